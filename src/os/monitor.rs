//! A lock that a signal handler can never find held by its own thread, and a way to wait on it.
//!
//! A handler may call `exit`, which comes back to the guard. So signals are blocked while the lock
//! is held. A wait holds nothing and blocks nothing, which a condition variable cannot offer.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::thread::BlockedSignals;
use crate::Deadline;

#[derive(Default)]
pub struct Monitor<T> {
    value: Mutex<T>,
    /// Read under the lock, so a change after that read makes the kernel refuse the sleep.
    changes: AtomicU32,
}

pub struct Locked<'a, T> {
    // Dropped in this order.
    guard: MutexGuard<'a, T>,
    _blocked: BlockedSignals,
}

impl<T> Monitor<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: Mutex::new(value),
            changes: AtomicU32::new(0),
        }
    }

    /// It goes on working after a panic on another thread.
    pub fn lock(&self) -> Locked<'_, T> {
        let _blocked = BlockedSignals::asynchronous();
        let guard = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        Locked { guard, _blocked }
    }

    /// Has every waiter look again. Call it after a change.
    pub fn notify(&self) {
        self.changes.fetch_add(1, SeqCst);
        self.futex(libc::FUTEX_WAKE, i32::MAX as u32, None);
    }

    /// Waits until `is_done`, or the deadline.
    pub fn wait(&self, deadline: Deadline, is_done: impl Fn(&T) -> bool) -> Locked<'_, T> {
        loop {
            let locked = self.lock();
            if is_done(&locked) || deadline.has_passed() {
                return locked;
            }
            let seen = self.changes.load(SeqCst);
            drop(locked);
            let timeout = deadline.remaining().map(|left| libc::timespec {
                tv_sec: left.as_secs().try_into().unwrap_or(libc::time_t::MAX),
                tv_nsec: left.subsec_nanos().into(),
            });
            self.futex(libc::FUTEX_WAIT, seen, timeout.as_ref());
        }
    }

    fn futex(&self, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
        let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the word and the timeout outlive the call.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.changes.as_ptr(),
                operation,
                value,
                timeout,
            )
        };
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
