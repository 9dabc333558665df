//! Runs a function when the process exits normally.

/// Adds `handler` to those that `exit` runs, also while it runs them. Returns whether it did.
pub fn register(handler: extern "C" fn()) -> bool {
    // SAFETY: the library is never unloaded, so the function outlives the process.
    unsafe { libc::atexit(handler) == 0 }
}

/// Whether the caller is the thread that runs `main`.
pub fn is_main_thread() -> bool {
    super::process::thread_id() == i64::from(std::process::id())
}
