//! Holds a lock across `fork`, for the rare state that a child must inherit whole.

use std::sync::atomic::{AtomicBool, Ordering};

/// From now on, runs `before` ahead of each fork, and `after` in both processes.
///
/// Racing threads may each add the pair, as a lock here would not survive fork. So both functions
/// must bear being called twice in a row.
pub fn around_fork(added: &AtomicBool, before: extern "C" fn(), after: extern "C" fn()) {
    if !added.load(Ordering::Acquire) {
        // SAFETY: both functions are safe to call, and the library is never unloaded.
        if unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) } == 0 {
            added.store(true, Ordering::Release);
        }
    }
}
