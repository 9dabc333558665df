//! The one error type. It is cheap to clone, as a failure is handed to every later caller.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::text;

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not succeed. The values are those of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum Status {
    /// The clean end of a stream.
    Closed = 1,
    /// The object was cancelled.
    Cancelled = 2,
    /// The time ran out.
    Timeout = 3,
    /// User code, or another rank, failed.
    Failed = 4,
    /// An argument or a variable is wrong.
    Invalid = 5,
    /// This machine or this job lacks what the call needs.
    Unavailable = 6,
    /// The system refused a thread, memory or a descriptor.
    Exhausted = 7,
    /// The object was inherited through `fork`.
    Forked = 8,
    /// Initialisers wait for each other.
    Cycle = 9,
    /// A bug in unhang.
    Internal = 11,
}

/// A status with its message and, at times, the exception object that caused it.
#[derive(Clone)]
pub struct Error {
    status: Status,
    body: Body,
}

#[derive(Clone)]
enum Body {
    Fixed(&'static str),
    Shared(Arc<Described>),
}

struct Described {
    message: String,
    detail: Option<Box<dyn Any + Send + Sync>>,
}

impl Error {
    /// An error with this message, which is cut and marked beyond 64 KiB.
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self::described(status, message.into(), None)
    }

    /// An error that allocates nothing, for hot paths and for a lack of memory.
    pub const fn fixed(status: Status, message: &'static str) -> Self {
        Self {
            status,
            body: Body::Fixed(message),
        }
    }

    /// A failure of user code.
    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Status::Failed, message)
    }

    /// A failure of user code that carries a value to whoever receives it.
    pub fn failed_with(message: impl Into<String>, detail: impl Any + Send + Sync) -> Self {
        Self::described(Status::Failed, message.into(), Some(Box::new(detail)))
    }

    /// This status and message, with another value attached.
    pub(crate) fn with_detail(&self, detail: impl Any + Send + Sync) -> Self {
        Self::described(self.status, self.message().into(), Some(Box::new(detail)))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Status::Invalid, message)
    }

    /// The failure that stands for a caught panic.
    pub(crate) fn from_panic(status: Status, panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<&str>().copied();
        let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        Self::new(
            status,
            format!("panicked: {}", text.unwrap_or("no message")),
        )
    }

    fn described(
        status: Status,
        message: String,
        detail: Option<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        let message = text::cut(message, text::MESSAGE_LIMIT);
        Self {
            status,
            body: Body::Shared(Arc::new(Described { message, detail })),
        }
    }

    /// What kind of error this is.
    pub fn status(&self) -> Status {
        self.status
    }

    /// What was wrong.
    pub fn message(&self) -> &str {
        match &self.body {
            Body::Fixed(message) => message,
            Body::Shared(described) => &described.message,
        }
    }

    /// The value given to [`Error::failed_with`], if it is a `T`.
    pub fn detail<T: Any>(&self) -> Option<&T> {
        match &self.body {
            Body::Fixed(_) => None,
            Body::Shared(described) => described.detail.as_ref()?.downcast_ref(),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.status, self.message())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}
