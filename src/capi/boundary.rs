//! The one gate between C and the core: no panic crosses it, and every error leaves its message.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::last_error;
use super::status::{UNHANG_OK, unhang_status};
use crate::guard::{self, Outcome};
use crate::os::thread_sanitizer;
use crate::{Error, Result, Status};

/// Runs the body of a C function that returns a status.
#[inline(always)]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> unhang_status {
    call_for_status(|| body().map(|()| UNHANG_OK))
}

/// As [`call`], for a body with more than one good outcome.
#[inline(always)]
pub(super) fn call_for_status(body: impl FnOnce() -> Result<unhang_status>) -> unhang_status {
    let _stay = thread_sanitizer::inside();
    call_often(body)
}

/// As [`call_for_status`], for a count that hands nothing from one thread to another. Threads that
/// meet only there are not ordered by it, so ThreadSanitizer still sees their races.
#[inline(always)]
pub(super) fn call_often(body: impl FnOnce() -> Result<unhang_status>) -> unhang_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => report(error),
        Err(panic) => report(Error::from_panic(Status::Internal, &*panic)),
    }
}

/// Runs the body of a C function that has no status, and gives `fallback` if it fails.
#[inline(always)]
pub(super) fn call_or<T>(fallback: T, body: impl FnOnce() -> Result<T>) -> T {
    let mut value = fallback;
    call(|| body().map(|made| value = made));
    value
}

#[inline(never)]
fn report(mut error: Error) -> unhang_status {
    let _stay = thread_sanitizer::inside();
    let status = error.status();
    // If a failure cancelled the wait, the trainer has now noticed it.
    if status == Status::Cancelled
        && let Ok(Err(failure)) = catch_unwind(guard::check)
        && let Some(outcome) = failure.detail::<Outcome>()
    {
        error = error.with_detail(outcome.clone());
    }
    last_error::set(error);
    status as unhang_status
}
