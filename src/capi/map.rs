//! The map: a function that a pool applies to each item of a source.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::census::{unhang_stats, write_stats};
use super::context::{unhang_context_fn, unhang_release_fn};
use super::pointers::{self, SizedStruct, handle};
use super::pool::unhang_pool;
use super::queue::{Item, receive, releaser};
use super::source::{Offers, read_hooks, read_source, unhang_source, unhang_thread_hooks};
use super::status::unhang_status;
use crate::pool::{Map, MapOptions};

/// A flag of maps: results come as they are completed, and not in the source's order.
pub const UNHANG_MAP_UNORDERED: u64 = 2;

/// A flag of maps: the source gets a thread of its own. Otherwise the workers take turns at it, and
/// a source that blocks holds one of them.
pub const UNHANG_MAP_SOURCE_THREAD: u64 = 4;

/// Sets `*output` and returns `UNHANG_OK`, or fails with `unhang_set_error`. It owns `input`
/// whatever it returns.
pub type unhang_apply_fn = Option<
    unsafe extern "C" fn(
        input: *mut c_void,
        output: *mut *mut c_void,
        context: *mut c_void,
    ) -> unhang_status,
>;

/// How to make a map. Only `apply` is required.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_map_options {
    /// The struct's sizeof.
    pub size: usize,
    /// Runs for each item, on several workers at once.
    pub apply: unhang_apply_fn,
    /// Releases each output that no consumer will get, on any thread.
    pub release: unhang_release_fn,
    /// Passed to `apply` and `release`.
    pub context: *mut c_void,
    /// Runs when the map is freed and no `apply` is under way, on any thread.
    pub release_context: unhang_context_fn,
    /// The most items that are taken from the source and not yet consumed. By default twice the
    /// workers, and at least 16.
    pub in_flight: usize,
    /// Its name in the census.
    pub name: *const c_char,
    /// `UNHANG_MAP_UNORDERED`, `UNHANG_MAP_SOURCE_THREAD`, both or neither.
    pub flags: u64,
    /// Code to run on the source's thread. Without `UNHANG_MAP_SOURCE_THREAD` it is only released.
    pub source_hooks: *const unhang_thread_hooks,
    /// How long `unhang_map_free` waits: 1 s by default. With `UNHANG_ZERO` it only signals, and
    /// reports nothing.
    pub stop_timeout_ms: i64,
}

// SAFETY: it starts with its size, and has only words, for which zero is valid.
unsafe impl SizedStruct for unhang_map_options {}

/// A function that is being mapped over a source.
pub struct unhang_map(Map<Item>);

/// Starts to map `options->apply` over `source`. The caller frees `*map`, before or after the pool.
///
/// On `UNHANG_OK` it owns every context that it was given, and will close the source. It holds a
/// worker only while it has work for one. A pool that takes no more gives `UNHANG_CLOSED`,
/// `UNHANG_CANCELLED`, or the `UNHANG_FAILED` of its start hook.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_map_new(
    pool: *mut unhang_pool,
    source: *const unhang_source,
    options: *const unhang_map_options,
    map: *mut *mut unhang_map,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let map = pointers::new_handle(map, "map")?;
        let pool = handle(pool, "pool")?;
        let given = pointers::read_struct(options, "options")?;
        let mut offers = Offers::default();
        let context = offers.add(given.context, given.release_context);
        let apply = (context.bind(given.apply)).ok_or_else(|| pointers::null("options->apply"))?;
        let known = UNHANG_MAP_UNORDERED | UNHANG_MAP_SOURCE_THREAD;
        let flags = pointers::flags(given.flags, known, "options->flags")?;
        let options = MapOptions {
            in_flight: (given.in_flight != 0).then_some(given.in_flight),
            name: pointers::text(given.name).unwrap_or_default(),
            is_unordered: flags & UNHANG_MAP_UNORDERED != 0,
            has_source_thread: flags & UNHANG_MAP_SOURCE_THREAD != 0,
            source_hooks: read_hooks(given.source_hooks, "options->source_hooks", &mut offers)?,
            stop_timeout: pointers::limit(given.stop_timeout_ms, "options->stop_timeout_ms")?,
        };
        let source = read_source(source, &mut offers)?;
        let release = releaser(given.release, &context);
        let apply = Box::new(move |input: Item| {
            let mut output = std::ptr::null_mut();
            apply.try_call("apply", |apply, context| {
                apply(input.0, &mut output, context)
            })?;
            Ok(Item(output))
        });
        let started = options.start_with(&pool.0, source, apply, release)?;
        *map = pointers::into_handle(unhang_map(started));
        offers.accept();
        Ok(())
    })
}

/// Waits for a result. On `UNHANG_OK` the caller owns `*item`; otherwise it is NULL.
///
/// Otherwise: `UNHANG_CLOSED` after the last result; `UNHANG_FAILED` for ever, after the results
/// before the failure; `UNHANG_CANCELLED`; `UNHANG_TIMEOUT`. A worker of the same pool does the work
/// itself if no other is free, even past the timeout, so maps may nest. While the map's workers fill
/// every core, a waiting consumer lets results gather for up to 1 ms.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_map_next(
    map: *mut unhang_map,
    item: *mut *mut c_void,
    timeout_ms: i64,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        receive(item, timeout_ms, |timeout| {
            handle(map, "map")?.0.get_timeout(timeout)
        })
    })
}

/// Gives `UNHANG_CANCELLED` to every waiter, and interrupts the source. It only signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_map_cancel(map: *mut unhang_map) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(map, "map") }?.0.cancel())
}

/// Waits until the source is closed and no thread is at work for the map. From one of the map's own
/// callbacks it returns at once.
///
/// If no worker is free, it starts a thread to close a cancelled source that has none. After a
/// cancel, `UNHANG_TIMEOUT` names the threads, and the census shows them as stuck.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_map_wait(map: *mut unhang_map, timeout_ms: i64) -> unhang_status {
    call(|| {
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        // SAFETY: the caller's pointer is NULL or valid.
        unsafe { handle(map, "map") }?.0.wait(timeout)
    })
}

/// Fills `stats` with the map's line of the census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_map_stats(
    map: *mut unhang_map,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe { write_stats(stats, &handle(map, "map")?.0.stats()?) })
}

/// Cancels the map, releases its results, and waits as `unhang_map_wait` does.
///
/// A thread that is still in a callback after `stop_timeout_ms` is reported on stderr, and cleans up
/// when it returns. The map's own callbacks may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_map_free(map: *mut unhang_map) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(map) }
}
