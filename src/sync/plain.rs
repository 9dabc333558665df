//! Helpers for the standard library's locks, in code that no loom model runs.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::Deadline;

/// The library must go on working after a panic on another thread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `is_done`, or the deadline.
pub fn wait_until<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Deadline,
    mut is_done: impl FnMut(&T) -> bool,
) -> MutexGuard<'a, T> {
    match deadline.remaining() {
        None => changed
            .wait_while(guard, |value| !is_done(value))
            .unwrap_or_else(PoisonError::into_inner),
        Some(left) => {
            changed
                .wait_timeout_while(guard, left, |value| !is_done(value))
                .unwrap_or_else(PoisonError::into_inner)
                .0
        }
    }
}
