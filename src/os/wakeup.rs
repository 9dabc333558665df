//! Wakes the guard's thread from anywhere in the process, a signal handler included.

use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize, Ordering::SeqCst};

use super::poll::Waker;

static WAKER: AtomicPtr<Waker> = AtomicPtr::new(std::ptr::null_mut());
static CALLERS: AtomicUsize = AtomicUsize::new(0);
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Replaces the waker. Calls must not race each other.
pub fn install(waker: Option<Arc<Waker>>) {
    let new = waker.map_or(std::ptr::null(), Arc::into_raw);
    let old = WAKER.swap(new.cast_mut(), SeqCst);
    if OWNER.load(SeqCst) != std::process::id() {
        // What a forked child has inherited is left alone, and counts threads that it lacks.
        CALLERS.store(0, SeqCst);
        OWNER.store(std::process::id(), SeqCst);
    } else if !old.is_null() {
        while CALLERS.load(SeqCst) != 0 {
            std::thread::yield_now();
        }
        // SAFETY: it came from `into_raw`, and no caller of `wake` has it any more.
        drop(unsafe { Arc::from_raw(old) });
    }
}

/// Async-signal-safe. Call it with signals blocked, or from a handler.
pub fn wake() {
    if OWNER.load(SeqCst) == std::process::id() {
        CALLERS.fetch_add(1, SeqCst);
        // SAFETY: NULL, or a waker that `install` keeps while there are callers.
        unsafe { WAKER.load(SeqCst).as_ref() }.inspect(|waker| waker.wake());
        CALLERS.fetch_sub(1, SeqCst);
    }
}
