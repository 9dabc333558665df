//! Descriptors that no forked child inherits, so that they close when this process ends.

use std::cell::UnsafeCell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use super::fork::Origin;

/// A spin lock, as it is taken before `fork` and given back by another handler after it.
struct Table {
    locked: AtomicBool,
    descriptors: UnsafeCell<Vec<RawFd>>,
}

// SAFETY: `descriptors` is touched only while `locked` is held.
unsafe impl Sync for Table {}

static TABLE: Table = Table {
    locked: AtomicBool::new(false),
    descriptors: UnsafeCell::new(Vec::new()),
};
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn lock() {
    while TABLE.locked.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    TABLE.locked.store(false, Ordering::Release);
}

extern "C" fn close_in_child() {
    // SAFETY: the lock was taken before the fork. The owners of these never close them in a child.
    for fd in unsafe { &mut *TABLE.descriptors.get() }.drain(..) {
        // SAFETY: as above.
        unsafe { libc::close(fd) };
    }
    unlock();
}

fn with_table<T>(body: impl FnOnce(&mut Vec<RawFd>) -> T) -> T {
    if !WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(close_in_child)) };
    }
    lock();
    // SAFETY: the lock is held.
    let result = body(unsafe { &mut *TABLE.descriptors.get() });
    unlock();
    result
}

/// Owns a descriptor that is closed in every forked child.
pub struct Unshared<T: AsRawFd> {
    owner: ManuallyDrop<T>,
    origin: Origin,
}

impl<T: AsRawFd> Unshared<T> {
    /// Runs `open`, which must not block, with `fork` held off.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        Self::open_many(|| open().map(|owner| [owner])).map(|[one]| one)
    }

    pub fn open_many<const N: usize>(
        open: impl FnOnce() -> io::Result<[T; N]>,
    ) -> io::Result<[Self; N]> {
        let origin = Origin::current();
        with_table(|table| {
            let owners = open()?;
            table.extend(owners.iter().map(T::as_raw_fd));
            Ok(owners.map(|owner| Self {
                owner: ManuallyDrop::new(owner),
                origin,
            }))
        })
    }
}

impl<T: AsRawFd> Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsRawFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            with_table(|table| {
                table.retain(|&fd| fd != self.owner.as_raw_fd());
                // SAFETY: this is its last use.
                unsafe { ManuallyDrop::drop(&mut self.owner) };
            });
        }
    }
}
