//! The callbacks that prefetchers, pools and maps take: a source, and hooks for threads.

use std::ffi::c_void;
use std::sync::Arc;

use super::context::{
    Callback, Context, Hook, Notice, notify, unhang_context_fn, unhang_hook_fn, unhang_release_fn,
};
use super::last_error;
use super::pointers::{self, SizedStruct};
use super::queue::{Item, releaser};
use super::status::{UNHANG_CLOSED, UNHANG_OK, unhang_status};
use crate::Result;
use crate::prefetch::{Reader, Source};
use crate::sync::hooks::{Hooks, ThreadHooks};

/// Runs first on a new thread. It returns `UNHANG_OK`, or fails with `unhang_set_error`.
pub type unhang_start_fn =
    Option<unsafe extern "C" fn(worker_index: usize, context: *mut c_void) -> unhang_status>;

/// Runs last on a thread.
pub type unhang_stop_fn = Option<unsafe extern "C" fn(worker_index: usize, context: *mut c_void)>;

/// Sets `*item` and returns `UNHANG_OK`, returns `UNHANG_CLOSED` at the end of the epoch, or fails
/// with `unhang_set_error`. Any other status is a failure too.
pub type unhang_next_fn =
    Option<unsafe extern "C" fn(item: *mut *mut c_void, context: *mut c_void) -> unhang_status>;

/// Code that runs on each thread of a pool or a prefetcher. Every callback is optional.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_thread_hooks {
    /// The struct's sizeof.
    pub size: usize,
    /// Runs first. A failure breaks the pool or the prefetcher, and later results carry it.
    pub start: unhang_start_fn,
    /// Runs last, if `start` succeeded.
    pub stop: unhang_stop_fn,
    /// Runs before the thread spins or sleeps in the library, also inside a callback. Python lets go
    /// of the GIL here. Threads with this hook take turns with their consumer in runs of items.
    pub before_wait: unhang_context_fn,
    /// Runs after each `before_wait`, before any other callback on that thread.
    pub after_wait: unhang_context_fn,
    /// Passed to each callback, from several threads at once in a pool.
    pub context: *mut c_void,
    /// Runs when the last thread has stopped, on any thread.
    pub release_context: unhang_context_fn,
}

// SAFETY: it starts with its size, and has only pointers, for which zero is valid.
unsafe impl SizedStruct for unhang_thread_hooks {}

/// Where a prefetcher or a map gets its items. Only `next` is required.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_source {
    /// The struct's sizeof.
    pub size: usize,
    /// Gives the next item, which the library then owns. It never runs twice at once.
    pub next: unhang_next_fn,
    /// Starts the next epoch and returns `UNHANG_OK`, or returns `UNHANG_CLOSED` if there is none.
    /// A map reads one epoch, and never calls it.
    pub restart: unhang_hook_fn,
    /// Frees `next` from a blocking read, which may be just about to start. It runs at most once, on
    /// the thread that cancels, never during or after `close`, and must not block.
    pub interrupt: unhang_context_fn,
    /// Runs once, after the last `next`, on the source's own thread where it has one.
    pub close: unhang_context_fn,
    /// Releases each item that was read and will not be used, on any thread, also after `close`.
    pub release: unhang_release_fn,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// Runs after all the others, on any thread.
    pub release_context: unhang_context_fn,
}

// SAFETY: it starts with its size, and has only pointers, for which zero is valid.
unsafe impl SizedStruct for unhang_source {}

/// The contexts that a call was given. They stay the caller's unless it succeeds.
///
/// cbindgen:ignore
#[derive(Default)]
pub(super) struct Offers(Vec<Arc<Context>>);

impl Offers {
    pub(super) fn add(&mut self, pointer: *mut c_void, release: unhang_context_fn) -> Arc<Context> {
        let context = Context::offered(pointer, release);
        self.0.push(context.clone());
        context
    }

    pub(super) fn accept(self) {
        self.0.iter().for_each(|context| context.take());
    }
}

/// cbindgen:ignore
struct CallerHooks {
    start: Option<Callback<unsafe extern "C" fn(usize, *mut c_void) -> unhang_status>>,
    stop: Option<Callback<unsafe extern "C" fn(usize, *mut c_void)>>,
    before_wait: Option<Callback<Notice>>,
    after_wait: Option<Callback<Notice>>,
    _context: Arc<Context>,
}

impl ThreadHooks for CallerHooks {
    fn start(&self, index: usize) -> Result<()> {
        let Some(start) = &self.start else {
            return Ok(());
        };
        // SAFETY: the caller gave this function for this context.
        start.try_call("start", |start, context| unsafe { start(index, context) })
    }

    fn stop(&self, index: usize) {
        // The last error may hold an object that needs what `stop` is about to take down.
        drop(last_error::take());
        if let Some(stop) = &self.stop {
            // SAFETY: the caller gave this function for this context.
            stop.call(|stop, context| unsafe { stop(index, context) });
        }
    }

    fn before_wait(&self) {
        notify(self.before_wait.as_ref());
    }

    fn after_wait(&self) {
        notify(self.after_wait.as_ref());
    }

    fn shares_a_lock(&self) -> bool {
        self.before_wait.is_some()
    }
}

/// A caller's hooks, from a pointer that is NULL or valid.
pub(super) unsafe fn read_hooks(
    hooks: *const unhang_thread_hooks,
    name: &str,
    offers: &mut Offers,
) -> Result<Hooks> {
    if hooks.is_null() {
        return Ok(None);
    }
    // SAFETY: this function's rule.
    let given = unsafe { pointers::read_struct(hooks, name) }?;
    let context = offers.add(given.context, given.release_context);
    Ok(Some(Arc::new(CallerHooks {
        start: context.bind(given.start),
        stop: context.bind(given.stop),
        before_wait: context.bind(given.before_wait),
        after_wait: context.bind(given.after_wait),
        _context: context,
    })))
}

/// cbindgen:ignore
struct CallerSource {
    next: Callback<unsafe extern "C" fn(*mut *mut c_void, *mut c_void) -> unhang_status>,
    restart: Option<Callback<Hook>>,
}

/// Runs a callback for which `UNHANG_CLOSED` is no failure, and returns whether there is more.
#[inline]
fn has_more<F: Copy>(
    name: &str,
    callback: &Callback<F>,
    call: impl FnOnce(F, *mut c_void) -> unhang_status,
) -> Result<bool> {
    let mut has_more = true;
    callback.try_call(name, |function, context| match call(function, context) {
        UNHANG_CLOSED => {
            has_more = false;
            UNHANG_OK
        }
        other => other,
    })?;
    Ok(has_more)
}

impl Reader<Item> for CallerSource {
    fn next(&mut self) -> Result<Option<Item>> {
        let mut item = std::ptr::null_mut();
        // SAFETY: the caller gave this function for this context.
        let has_item = has_more("next", &self.next, |next, context| unsafe {
            next(&mut item, context)
        })?;
        Ok(has_item.then_some(Item(item)))
    }

    fn has_epochs(&self) -> bool {
        self.restart.is_some()
    }

    fn restart(&mut self) -> Result<bool> {
        let Some(restart) = &self.restart else {
            return Ok(false);
        };
        // SAFETY: the caller gave this function for this context.
        has_more("restart", restart, |restart, context| unsafe {
            restart(context)
        })
    }
}

/// A caller's source, from a pointer that is NULL or valid.
pub(super) unsafe fn read_source(
    source: *const unhang_source,
    offers: &mut Offers,
) -> Result<Source<Item>> {
    if source.is_null() {
        return Err(pointers::null("source"));
    }
    // SAFETY: this function's rule.
    let given = unsafe { pointers::read_struct(source, "source") }?;
    let context = offers.add(given.context, given.release_context);
    let reader = CallerSource {
        next: context
            .bind(given.next)
            .ok_or_else(|| pointers::null("source->next"))?,
        restart: context.bind(given.restart),
    };
    let bound = |callback: unhang_context_fn| {
        let callback = context.bind(callback);
        move || notify(callback.as_ref())
    };
    let source = Source::from_reader(reader, releaser(given.release, &context));
    Ok(source
        .on_interrupt(bound(given.interrupt))
        .on_close(bound(given.close)))
}
