//! Deadlines on the monotonic clock. One deadline can be shared by many waits.

use std::time::{Duration, Instant};

/// The moment at which a wait gives up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Deadline {
    /// Try once. This reads no clock.
    Now,
    /// Wait until then.
    At(Instant),
    /// Wait until woken.
    Never,
}

impl Deadline {
    /// `timeout` from now. One that is too long for the clock never comes.
    #[inline]
    pub fn after(timeout: Duration) -> Self {
        match timeout {
            Duration::ZERO => Self::Now,
            Duration::MAX => Self::Never,
            _ => Instant::now()
                .checked_add(timeout)
                .map_or(Self::Never, Self::At),
        }
    }

    /// `span` later. `Now` and `Never` stay as they are.
    pub(crate) fn plus(self, span: Duration) -> Self {
        match self {
            Self::At(start) => start.checked_add(span).map_or(Self::Never, Self::At),
            other => other,
        }
    }

    /// The time left, or `None` if there is no bound.
    pub fn remaining(self) -> Option<Duration> {
        match self {
            Self::Now => Some(Duration::ZERO),
            Self::At(end) => Some(end.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    /// Whether no time is left.
    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}
