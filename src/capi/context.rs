//! The callback types, and the owner of a callback's context.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::last_error;
use super::status::unhang_status;
use crate::Result;
use crate::os::fork::Origin;

/// Releases an item that nobody will receive. It may run on any thread.
pub type unhang_release_fn = Option<unsafe extern "C" fn(item: *mut c_void, context: *mut c_void)>;

/// A callback that cannot fail, such as the one that releases a context.
pub type unhang_context_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// A callback that returns `UNHANG_OK`, or fails with `return unhang_set_error("why");`.
pub type unhang_hook_fn = Option<unsafe extern "C" fn(context: *mut c_void) -> unhang_status>;

/// A caller's context. Once it is taken it is released when dropped, except in a forked child.
///
/// cbindgen:ignore
pub(super) struct Context {
    pointer: *mut c_void,
    release: unhang_context_fn,
    origin: Origin,
    taken: AtomicBool,
}

// SAFETY: the header tells callers on which threads each callback gets its context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// A context that the library owns from now on.
    pub(super) fn taken(pointer: *mut c_void, release: unhang_context_fn) -> Self {
        Self {
            pointer,
            release,
            origin: Origin::current(),
            taken: AtomicBool::new(true),
        }
    }

    /// A context that stays the caller's until [`Context::take`], as the call may yet fail.
    pub(super) fn offered(pointer: *mut c_void, release: unhang_context_fn) -> Arc<Self> {
        let context = Self::taken(pointer, release);
        context.taken.store(false, Ordering::Relaxed);
        Arc::new(context)
    }

    pub(super) fn take(&self) {
        // Relaxed: dropping the caller's `Arc` orders this before the release.
        self.taken.store(true, Ordering::Relaxed);
    }

    pub(super) fn pointer(&self) -> *mut c_void {
        self.pointer
    }

    /// Runs a hook that came with this context. A missing one succeeds.
    pub(super) fn run(&self, name: &str, hook: unhang_hook_fn) -> Result<()> {
        let Some(hook) = hook else { return Ok(()) };
        // SAFETY: the caller gave this function for this context.
        last_error::from_callback(name, || unsafe { hook(self.pointer) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(release) = self.release
            && *self.taken.get_mut()
            && !self.origin.is_inherited()
        {
            // SAFETY: the caller gave this function for this context, and this is its last use.
            unsafe { release(self.pointer) };
        }
    }
}
