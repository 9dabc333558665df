//! The registry: what is alive, and stopping all of it.

use std::ffi::{CStr, c_char};

use super::boundary::{call, call_or};
use super::pointers::{self, SizedStruct};
use super::status::unhang_status;
use crate::registry::{self, Kind, State, Stats, nanoseconds};
use crate::{Error, Result, Status};

/// A queue, until both its ends are freed.
pub const UNHANG_KIND_QUEUE: i32 = 1;
/// A pool of workers.
pub const UNHANG_KIND_POOL: i32 = 2;
/// A prefetcher.
pub const UNHANG_KIND_PREFETCH: i32 = 3;
/// A map on a pool.
pub const UNHANG_KIND_MAP: i32 = 4;
/// One thread of another object.
pub const UNHANG_KIND_THREAD: i32 = 5;
/// A progress bar.
pub const UNHANG_KIND_PROGRESS: i32 = 6;
/// A feed of batches to a GPU.
pub const UNHANG_KIND_FEED: i32 = 7;

/// At work, or ready for it.
pub const UNHANG_STATE_RUNNING: i32 = 1;
/// It takes nothing new.
pub const UNHANG_STATE_CLOSED: i32 = 2;
/// It was told to stop.
pub const UNHANG_STATE_CANCELLED: i32 = 3;
/// User code failed.
pub const UNHANG_STATE_FAILED: i32 = 4;
/// It was told to stop, and user code kept a thread past the deadline.
pub const UNHANG_STATE_STUCK: i32 = 5;

/// cbindgen:ignore
const _: () = assert!(
    Kind::Queue as i32 == UNHANG_KIND_QUEUE
        && Kind::Pool as i32 == UNHANG_KIND_POOL
        && Kind::Prefetch as i32 == UNHANG_KIND_PREFETCH
        && Kind::Map as i32 == UNHANG_KIND_MAP
        && Kind::Thread as i32 == UNHANG_KIND_THREAD
        && Kind::Progress as i32 == UNHANG_KIND_PROGRESS
        && Kind::Feed as i32 == UNHANG_KIND_FEED
        && State::Running as i32 == UNHANG_STATE_RUNNING
        && State::Closed as i32 == UNHANG_STATE_CLOSED
        && State::Cancelled as i32 == UNHANG_STATE_CANCELLED
        && State::Failed as i32 == UNHANG_STATE_FAILED
        && State::Stuck as i32 == UNHANG_STATE_STUCK
);

/// One object at one moment. Set `size`, and the library fills in the rest.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_stats {
    /// The struct's sizeof.
    pub size: usize,
    /// Unique in this process, and larger for a younger object.
    pub id: u64,
    /// An `UNHANG_KIND_` value.
    pub kind: i32,
    /// An `UNHANG_STATE_` value.
    pub state: i32,
    /// The time since it was made.
    pub age_ns: i64,
    /// The bound on its items. For a pool, its workers.
    pub capacity: u64,
    /// Items that wait for a consumer. For a pool, jobs that are not done.
    pub queued: u64,
    /// Items put in. For a pool, jobs submitted.
    pub produced: u64,
    /// Items taken out. For a pool, jobs done.
    pub consumed: u64,
    /// Time spent waiting for room. When this grows, the consumer is the slow side.
    pub producer_wait_ns: i64,
    /// Time spent waiting for items, or by a pool's workers for work. When this grows, the producer
    /// is the slow side.
    pub consumer_wait_ns: i64,
    /// Its threads that still run. Each is listed by itself too.
    pub threads: u64,
    /// Page-locked host memory that it holds.
    pub pinned_bytes: u64,
    /// GPU memory that it holds.
    pub device_bytes: u64,
    /// The name that it was given, or else its kind's. A long one is cut and marked.
    pub name: [c_char; 128],
}

// SAFETY: it starts with its size, and has only integers, without padding.
unsafe impl SizedStruct for unhang_stats {}

/// A snapshot of everything that is alive.
pub struct unhang_census(Vec<Stats>);

/// Fills a caller's `unhang_stats`, which is NULL or as long as its size says.
pub(super) unsafe fn write_stats(out: *mut unhang_stats, stats: &Stats) -> Result<()> {
    let filled = unhang_stats {
        size: 0,
        id: stats.id,
        kind: stats.kind as i32,
        state: stats.state as i32,
        age_ns: nanoseconds(stats.age),
        capacity: stats.capacity,
        queued: stats.queued,
        produced: stats.produced,
        consumed: stats.consumed,
        producer_wait_ns: nanoseconds(stats.producer_wait),
        consumer_wait_ns: nanoseconds(stats.consumer_wait),
        threads: stats.threads,
        pinned_bytes: stats.pinned_bytes,
        device_bytes: stats.device_bytes,
        name: pointers::text_field(&stats.name),
    };
    // SAFETY: this function's rule.
    unsafe { pointers::write_struct(out, "stats", filled) }
}

/// Lists every live object and thread, oldest first. The guard and its threads are not listed.
///
/// The caller frees `*census`. It is a copy, and keeps nothing alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_census_new(census: *mut *mut unhang_census) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is NULL or valid.
        let census = unsafe { pointers::new_handle(census, "census") }?;
        *census = pointers::into_handle(unhang_census(registry::census()));
        Ok(())
    })
}

/// How many objects the census lists. NULL gives 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_census_count(census: *const unhang_census) -> usize {
    call_or(0, || {
        // SAFETY: the caller's pointer is NULL or valid.
        Ok(unsafe { pointers::handle(census, "census") }?.0.len())
    })
}

/// Fills `stats` with one object. An index past the end is `UNHANG_INVALID`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_census_get(
    census: *const unhang_census,
    index: usize,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let listed = &pointers::handle(census, "census")?.0;
        let count = listed.len();
        let past = || {
            Error::invalid(format!(
                "index is {index}; pass one below the count, {count}"
            ))
        };
        write_stats(stats, listed.get(index).ok_or_else(past)?)
    })
}

/// Writes the census as a JSON array of objects with the fields of `unhang_stats`.
///
/// As with snprintf, `buffer` gets what fits and a NUL, and `*length`, if given, the whole length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_census_json(
    census: *const unhang_census,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let json = registry::to_json(&pointers::handle(census, "census")?.0);
        pointers::text_out(&json, buffer, capacity, length)
    })
}

/// Frees a census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_census_free(census: *mut unhang_census) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(census) }
}

fn name_of(value: i32, names: &[&'static CStr]) -> *const c_char {
    let name = usize::try_from(value)
        .ok()
        .and_then(|value| names.get(value.checked_sub(1)?));
    name.unwrap_or(&c"unknown").as_ptr()
}

/// A kind's name, such as "queue", or "unknown". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_kind_name(kind: i32) -> *const c_char {
    name_of(kind, &Kind::NAMES)
}

/// A state's name, such as "stuck", or "unknown". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_state_name(state: i32) -> *const c_char {
    name_of(state, &State::NAMES)
}

/// Cancels every queue, pool, prefetcher, map and feed. Objects made later work.
///
/// It only signals: it never blocks, releases nothing, and runs no callback but `interrupt`.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_cancel_all() -> unhang_status {
    call(|| {
        registry::cancel_all();
        Ok(())
    })
}

/// As `unhang_cancel_all`, for prefetchers, maps, feeds and whatever has `UNHANG_CANCEL_ON_FAILURE`.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_cancel_read_ahead() -> unhang_status {
    call(|| {
        registry::cancel_read_ahead(&Error::fixed(Status::Cancelled, "read-ahead was cancelled"));
        Ok(())
    })
}

/// Waits until the jobs of every pool that is not cancelled are done, and those that they submit.
///
/// Called from a job, it does not wait for that job. `UNHANG_TIMEOUT` names the busy pools.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_wait_for_jobs(timeout_ms: i64) -> unhang_status {
    call(|| registry::wait_for_jobs(pointers::timeout(timeout_ms, "timeout_ms")?))
}

/// As `unhang_wait_for_jobs`, for a language runtime that must finish its jobs before `exit` would.
///
/// If no job can start for a second, the maps that hold their workers are cancelled, and after
/// another all read-ahead is. The time adds up over calls that return `UNHANG_TIMEOUT`. After
/// 4 s it prints which jobs it waits for, and their stacks.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_finish_jobs(timeout_ms: i64) -> unhang_status {
    call(|| registry::finish_jobs(pointers::timeout(timeout_ms, "timeout_ms")?))
}

/// Waits, under one deadline, until every thread that was told to stop is gone, but for the caller.
///
/// `UNHANG_TIMEOUT` names the threads that are left, and the census then shows them as stuck.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_wait_for_threads(timeout_ms: i64) -> unhang_status {
    call(|| registry::wait_for_threads(pointers::timeout(timeout_ms, "timeout_ms")?))
}

/// Inside a job, a source or a mapped function: 1 if that work has been cancelled. Otherwise 0.
///
/// A callback that runs for long should ask now and then, and return early.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_cancelled() -> i32 {
    call_or(0, || Ok(registry::cancelled().into()))
}
