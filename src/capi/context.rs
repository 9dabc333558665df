//! The callback types, and the owner of a callback's context. Neither outlives its code.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::function::Function;
use super::status::unhang_status;
use crate::Result;
use crate::os::fork::Origin;

/// Releases an item that nobody will receive. It may run on any thread.
pub type unhang_release_fn = Option<unsafe extern "C" fn(item: *mut c_void, context: *mut c_void)>;

/// A callback that cannot fail, such as the one that releases a context.
pub type unhang_context_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// A callback that returns `UNHANG_OK`, or fails with `return unhang_set_error("why");`.
pub type unhang_hook_fn = Option<unsafe extern "C" fn(context: *mut c_void) -> unhang_status>;

/// cbindgen:ignore
pub(super) type Notice = unsafe extern "C" fn(*mut c_void);

/// cbindgen:ignore
pub(super) type Hook = unsafe extern "C" fn(*mut c_void) -> unhang_status;

/// A caller's context. Once it is taken it is released when dropped, except in a forked child.
///
/// cbindgen:ignore
pub(super) struct Context {
    pointer: *mut c_void,
    release: Option<Function<Notice>>,
    origin: Origin,
    taken: AtomicBool,
}

// SAFETY: the header tells callers on which threads each callback gets its context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// A context that stays the caller's until [`Context::take`], as the call may yet fail.
    pub(super) fn new(pointer: *mut c_void, release: unhang_context_fn) -> Self {
        Self {
            pointer,
            release: release.map(Function::new),
            origin: Origin::current(),
            taken: AtomicBool::new(false),
        }
    }

    /// As [`Context::new`], to be shared by several callbacks.
    pub(super) fn offered(pointer: *mut c_void, release: unhang_context_fn) -> Arc<Self> {
        Arc::new(Self::new(pointer, release))
    }

    /// A context that the library owns from now on.
    pub(super) fn taken(pointer: *mut c_void, release: unhang_context_fn) -> Self {
        let context = Self::new(pointer, release);
        context.take();
        context
    }

    pub(super) fn take(&self) {
        // Relaxed: dropping the caller's `Arc` orders this before the release.
        self.taken.store(true, Ordering::Relaxed);
    }

    pub(super) fn pointer(&self) -> *mut c_void {
        self.pointer
    }

    /// A function that came with this context, if it is not NULL.
    pub(super) fn bind<F: Copy>(self: &Arc<Self>, function: Option<F>) -> Option<Callback<F>> {
        Some(Callback {
            context: Arc::clone(self),
            function: Function::new(function?),
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(release) = &self.release
            && *self.taken.get_mut()
            && !self.origin.is_inherited()
        {
            // SAFETY: the caller gave this function for this context, and this is its last use.
            release.call(|release| unsafe { release(self.pointer) });
        }
    }
}

/// A caller's function with its context. Each method is that of [`Function`].
///
/// cbindgen:ignore
pub(super) struct Callback<F> {
    context: Arc<Context>,
    function: Function<F>,
}

impl<F: Copy> Callback<F> {
    pub(super) fn has_gone(&self) -> bool {
        self.function.has_gone()
    }

    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce(F, *mut c_void) -> T) -> Option<T> {
        (self.function).call(|function| call(function, self.context.pointer))
    }

    #[inline]
    pub(super) fn try_call(
        &self,
        name: &str,
        call: impl FnOnce(F, *mut c_void) -> unhang_status,
    ) -> Result<()> {
        (self.function).try_call(name, |function| call(function, self.context.pointer))
    }
}

impl Callback<Hook> {
    pub(super) fn run(&self, name: &str) -> Result<()> {
        // SAFETY: the caller gave this function for this context.
        self.try_call(name, |hook, context| unsafe { hook(context) })
    }
}

/// Runs a callback that cannot fail, if there is one.
#[inline]
pub(super) fn notify(callback: Option<&Callback<Notice>>) {
    if let Some(callback) = callback {
        // SAFETY: the caller gave this function for this context.
        callback.call(|notice, context| unsafe { notice(context) });
    }
}
