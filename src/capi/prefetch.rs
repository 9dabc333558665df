//! The prefetcher: a source that is read ahead on a thread of its own.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::census::{unhang_stats, write_stats};
use super::pointers::{self, SizedStruct, handle};
use super::queue::{Item, receive};
use super::source::{Offers, read_hooks, read_source, unhang_source, unhang_thread_hooks};
use super::status::unhang_status;
use crate::prefetch::{Options, Prefetch};

/// How to make a prefetcher.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_prefetch_options {
    /// The struct's sizeof.
    pub size: usize,
    /// The most items that are queued: 16 by default, or `UNHANG_UNBOUNDED`. The thread holds at
    /// most one more.
    pub depth: usize,
    /// Its name, and its thread's.
    pub name: *const c_char,
    /// Code to run on its thread.
    pub hooks: *const unhang_thread_hooks,
    /// How long `unhang_prefetch_free` waits: 1 s by default. With `UNHANG_ZERO` it only signals,
    /// and reports nothing.
    pub stop_timeout_ms: i64,
}

// SAFETY: it starts with its size, and has only words, for which zero is valid.
unsafe impl SizedStruct for unhang_prefetch_options {}

/// How far a prefetcher's consumer has come, which is what a checkpoint needs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_position {
    /// The struct's sizeof.
    pub size: usize,
    /// How many ends of epochs it has been given. A source without `restart` stays in epoch 0.
    pub epoch: u64,
    /// The items that it has been given since the last of those.
    pub consumed_in_epoch: u64,
    /// All the items that it has been given. What is only read ahead does not count.
    pub consumed: u64,
}

// SAFETY: it starts with its size, and has only words, for which zero is valid.
unsafe impl SizedStruct for unhang_position {}

/// A source that is being read ahead.
pub struct unhang_prefetch(Prefetch<Item>);

/// Starts a thread that reads `source` ahead. The caller frees `*prefetch`.
///
/// On `UNHANG_OK` it owns the contexts of the source and the hooks, and will close the source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_new(
    source: *const unhang_source,
    options: *const unhang_prefetch_options,
    prefetch: *mut *mut unhang_prefetch,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let prefetch = pointers::new_handle(prefetch, "prefetch")?;
        let given = pointers::read_struct(options, "options")?;
        let mut offers = Offers::default();
        let options = Options {
            depth: (given.depth != 0).then_some(given.depth),
            name: pointers::text(given.name).unwrap_or_default(),
            hooks: read_hooks(given.hooks, "options->hooks", &mut offers)?,
            stop_timeout: pointers::limit(given.stop_timeout_ms, "options->stop_timeout_ms")?,
        };
        let started = options.start(read_source(source, &mut offers)?)?;
        *prefetch = pointers::into_handle(unhang_prefetch(started));
        offers.accept();
        Ok(())
    })
}

/// Waits for an item. On `UNHANG_OK` the caller owns `*item`; otherwise it is NULL.
///
/// Otherwise: `UNHANG_CLOSED` once at the end of each epoch, and for ever after the last;
/// `UNHANG_FAILED` for ever, after the items before the failure, and likewise `UNHANG_EXHAUSTED` if
/// the items outgrew the memory; `UNHANG_CANCELLED`; `UNHANG_TIMEOUT`. The end of an epoch advances
/// the position's `epoch`, and the last end does not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_next(
    prefetch: *mut unhang_prefetch,
    item: *mut *mut c_void,
    timeout_ms: i64,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        receive(item, timeout_ms, |timeout| {
            handle(prefetch, "prefetch")?.0.get_timeout(timeout)
        })
    })
}

/// Fills `position`. It is exact while no `unhang_prefetch_next` is under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_position(
    prefetch: *mut unhang_prefetch,
    position: *mut unhang_position,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let now = handle(prefetch, "prefetch")?.0.position()?;
        let filled = unhang_position {
            size: 0,
            epoch: now.epoch,
            consumed_in_epoch: now.consumed_in_epoch,
            consumed: now.consumed,
        };
        pointers::write_struct(position, "position", filled)
    })
}

/// Gives `UNHANG_CANCELLED` to every waiter, and interrupts the source. It only signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_cancel(prefetch: *mut unhang_prefetch) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(prefetch, "prefetch") }?.0.cancel())
}

/// Waits until the source is closed and the thread is gone. On that thread it returns at once.
///
/// After a cancel, `UNHANG_TIMEOUT` names the thread, and the census shows it as stuck.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_wait(
    prefetch: *mut unhang_prefetch,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        // SAFETY: the caller's pointer is NULL or valid.
        unsafe { handle(prefetch, "prefetch") }?.0.wait(timeout)
    })
}

/// Fills `stats` with the prefetcher's line of the census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_stats(
    prefetch: *mut unhang_prefetch,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe { write_stats(stats, &handle(prefetch, "prefetch")?.0.stats()?) })
}

/// Cancels the prefetcher, releases what was read ahead, and waits for its thread.
///
/// A thread that is still in a callback after `stop_timeout_ms` is reported on stderr, and cleans up
/// when it returns. The source's own callbacks may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_prefetch_free(prefetch: *mut unhang_prefetch) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(prefetch) }
}
