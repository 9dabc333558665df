//! Calls user code so that neither its panic nor its status passes for the library's own.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result, Status};

/// Runs user code, whose panic is a failure like any other.
#[inline]
pub fn contain<T>(user_code: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(user_code)) {
        Ok(Err(error)) if error.status() != Status::Failed => Err(as_failure(&error)),
        Ok(result) => result,
        Err(panic) => Err(Error::from_panic(Status::Failed, &*panic)),
    }
}

/// Runs user code that cleans up. The panic hook has printed its panic, and the work must go on.
pub fn clean_up(user_code: impl FnOnce()) {
    drop(catch_unwind(AssertUnwindSafe(user_code)));
}

/// A `Closed` or a `Timeout` that user code passes on must not look like the stream's own.
#[cold]
fn as_failure(error: &Error) -> Error {
    Error::failed(error.message())
}
