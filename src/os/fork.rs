//! Tells a forked child from its parent, and gives the child fresh process-wide state.
//!
//! A child never touches the state that it inherited: a thread that no longer exists may hold its
//! locks.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use once_cell::race::OnceBox;

use crate::{Error, Result, Status};

// Relaxed is enough: it is written only in a new child, while that has one thread.
static FORKS: AtomicU64 = AtomicU64::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// The process in which an object was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    /// This process.
    pub fn current() -> Self {
        // Racing threads may each add the handler, which is harmless; a lock would not survive fork.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only touches an atomic, and the library is never unloaded.
            if unsafe { libc::pthread_atfork(None, None, Some(count_fork)) } == 0 {
                WATCHING.store(true, Ordering::Release);
            }
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked child of that process. Costs one load.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    /// The error for an inherited object, if this is one.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::fixed(
                Status::Forked,
                "this object belongs to the parent process and cannot be used after fork; make a new one in the child",
            ));
        }
        Ok(())
    }
}

/// A process-wide `T` that starts afresh in a forked child. Getting it never blocks.
pub struct PerProcess<T>(OnceBox<Generation<T>>);

struct Generation<T> {
    origin: Origin,
    value: T,
    next: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// This process's value. Racing threads may each build one, and all but one are dropped.
    pub fn get(&self) -> &T {
        let generation = self.0.get_or_init(|| {
            Box::new(Generation {
                origin: Origin::current(),
                value: T::default(),
                next: Self::new(),
            })
        });
        if generation.origin.is_inherited() {
            generation.next.get()
        } else {
            &generation.value
        }
    }
}
