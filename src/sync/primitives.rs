//! Locks, atomics and channels. Under `--cfg loom` they are loom's, so that the models check the
//! real code.

#[cfg(loom)]
pub use {
    super::model::{AtomicBool, AtomicU64, AtomicUsize, Receiver, Sender, bounded, unbounded},
    loom::sync::{Condvar, Mutex, MutexGuard},
    loom::thread::yield_now,
};
#[cfg(not(loom))]
pub use {
    crossbeam_channel::{Receiver, Sender, bounded, unbounded},
    std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize},
    std::sync::{Condvar, Mutex, MutexGuard},
    std::thread::yield_now,
};

use std::sync::PoisonError;

/// Locks `mutex`. No user code runs under a lock, so poison says nothing about the data.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
