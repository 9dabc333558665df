//! Helpers for the standard library's locks, in code that no loom model runs.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The library must go on working after a panic on another thread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
