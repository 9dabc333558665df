//! The primitives that the library synchronises with. Under `--cfg loom` they are loom's, so that
//! the models check the real code.

mod crowding;
mod event;
#[cfg(loom)]
mod model;
pub mod plain;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;

pub use event::Event;
#[cfg(all(test, loom))]
pub use model::check_orders;

#[cfg(not(loom))]
pub use {
    crossbeam_channel::{Receiver, Sender, bounded, unbounded},
    std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize},
    std::sync::{Condvar, Mutex, MutexGuard},
    std::thread::yield_now,
};
#[cfg(loom)]
pub use {
    loom::sync::{Condvar, Mutex, MutexGuard},
    loom::thread::yield_now,
    model::{AtomicBool, AtomicU64, AtomicUsize, Receiver, Sender, bounded, unbounded},
};

use crate::{Error, Result, Status};

/// Locks `mutex`. No user code runs under a lock, so poison says nothing about the data.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
