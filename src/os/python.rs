//! Calls code that belongs to this process's Python, without harm from its shutdown.

use std::ffi::{c_int, c_void};

type IsInitialized = unsafe extern "C" fn() -> c_int;

/// Room for a `struct _pthread_cleanup_buffer`.
type CleanupBuffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

#[derive(Clone, Copy)]
pub struct Python(IsInitialized);

impl Python {
    /// The interpreter, if the process has one that runs.
    pub fn running() -> Option<Self> {
        // SAFETY: that is the function's type, and the loader keeps a library that we have bound to.
        let found = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"Py_IsInitialized".as_ptr());
            std::mem::transmute::<*mut c_void, Option<IsInitialized>>(symbol)
        };
        found.map(Self).filter(|python| python.is_running())
    }

    /// False from the moment at which its `atexit` handlers have run.
    pub fn is_running(self) -> bool {
        // SAFETY: any thread may call it at any time.
        unsafe { self.0() != 0 }
    }

    /// Runs `body`, unless the shutdown has begun. If that overtakes `body`, this never returns.
    pub fn enter<T>(mut self, body: impl FnOnce() -> T) -> Option<T> {
        if !self.is_running() {
            return None;
        }
        // Before 3.13.8, Python ends such a thread with `pthread_exit`, and unwinding that through
        // Rust aborts the process. A handler that is not on the stack runs before any unwinding.
        let mut buffer = Box::new(CleanupBuffer::default());
        // SAFETY: the buffer and the argument outlive the pop, as a callback cannot unwind.
        unsafe { _pthread_cleanup_push(&mut *buffer, park, (&raw mut self).cast()) };
        let result = body();
        // SAFETY: it matches the push.
        unsafe { _pthread_cleanup_pop(&mut *buffer, 0) };
        Some(result)
    }
}

extern "C" fn park(python: *mut c_void) {
    // SAFETY: `enter` passed this, and its frame is still there.
    while !unsafe { *python.cast::<Python>() }.is_running() {
        // SAFETY: it has no argument.
        unsafe { libc::pause() };
    }
}
