//! The pool, and the jobs that are submitted to it.

use std::ffi::{c_char, c_void};

use super::boundary::{call, call_or};
use super::census::{unhang_stats, write_stats};
use super::context::{Context, unhang_context_fn, unhang_hook_fn};
use super::function::Function;
use super::pointers::{self, SizedStruct, handle};
use super::queue::UNHANG_CANCEL_ON_FAILURE;
use super::source::{Offers, read_hooks, unhang_thread_hooks};
use super::status::unhang_status;
use crate::pool::{self, Job, Options, Pool};

/// How to make a pool.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_pool_options {
    /// The struct's sizeof.
    pub size: usize,
    /// How many threads, at most 4096. By default, the cores that the process may use.
    pub workers: usize,
    /// Its name. Its threads are NAME-0, NAME-1 and so on.
    pub name: *const c_char,
    /// Code to run on each of its threads.
    pub hooks: *const unhang_thread_hooks,
    /// How long `unhang_pool_free` waits: 1 s by default. With `UNHANG_ZERO` it only closes the
    /// pool, and reports nothing.
    pub stop_timeout_ms: i64,
    /// `UNHANG_CANCEL_ON_FAILURE`, or 0.
    pub flags: u64,
}

// SAFETY: it starts with its size, and has only words, for which zero is valid.
unsafe impl SizedStruct for unhang_pool_options {}

/// A pool of worker threads.
pub struct unhang_pool(pub(super) Pool);

/// A job that was submitted to a pool.
pub struct unhang_job(Job<()>);

/// Starts a pool. The caller frees `*pool`.
///
/// If the system refuses a thread, the others end before they run a hook: `UNHANG_EXHAUSTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_new(
    options: *const unhang_pool_options,
    pool: *mut *mut unhang_pool,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let pool = pointers::new_handle(pool, "pool")?;
        let given = pointers::read_struct(options, "options")?;
        let flags = pointers::flags(given.flags, UNHANG_CANCEL_ON_FAILURE, "options->flags")?;
        let mut offers = Offers::default();
        let options = Options {
            workers: (given.workers != 0).then_some(given.workers),
            name: pointers::text(given.name).unwrap_or_default(),
            hooks: read_hooks(given.hooks, "options->hooks", &mut offers)?,
            stop_timeout: pointers::limit(given.stop_timeout_ms, "options->stop_timeout_ms")?,
            cancel_on_failure: flags != 0,
        };
        *pool = pointers::into_handle(unhang_pool(options.start()?));
        offers.accept();
        Ok(())
    })
}

/// Queues `run(context)` for a worker, and never blocks. The caller frees `*job`.
///
/// The job is finished, at the latest when the process exits, unless it is cancelled first. Either
/// way `release_context` runs once. `job` may be NULL; a failure that no wait has returned is printed
/// on stderr. A pool that takes no more gives `UNHANG_CLOSED`, `UNHANG_CANCELLED`, or the
/// `UNHANG_FAILED` of its start hook. With no memory for another job it gives `UNHANG_EXHAUSTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_submit(
    pool: *mut unhang_pool,
    run: unhang_hook_fn,
    context: *mut c_void,
    release_context: unhang_context_fn,
    job: *mut *mut unhang_job,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let wanted = (!job.is_null())
            .then(|| pointers::new_handle(job, "job"))
            .transpose()?;
        let pool = handle(pool, "pool")?;
        let run = Function::new(run.ok_or_else(|| pointers::null("run"))?);
        let context = Context::new(context, release_context);
        let submitted = pool.0.submit_if_accepted(|| {
            context.take();
            move || run.try_call("the job", |run| run(context.pointer()))
        })?;
        if let Some(job) = wanted {
            *job = pointers::into_handle(unhang_job(submitted));
        }
        Ok(())
    })
}

/// Waits until the job has run and its context is released. It may be called again.
///
/// It gives `UNHANG_OK`, the job's `UNHANG_FAILED`, `UNHANG_TIMEOUT`, or `UNHANG_CANCELLED` for a
/// job that will never run, whose context a cancelled pool may release later. A worker of the same
/// pool runs the job itself if no other is free, even past the timeout, so jobs may wait for jobs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_job_wait(job: *mut unhang_job, timeout_ms: i64) -> unhang_status {
    call(|| {
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        // SAFETY: the caller's pointer is NULL or valid.
        unsafe { handle(job, "job") }?.0.wait(timeout)
    })
}

/// Cancels a job that has not started, and releases its context on this thread.
///
/// One that has started runs on, and `unhang_cancelled` tells it. A wait says which it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_job_cancel(job: *mut unhang_job) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(job, "job") }?.0.cancel())
}

/// Frees a job's handle. The job goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_job_free(job: *mut unhang_job) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(job) }
}

/// Refuses new jobs and maps. Submitted jobs and live maps go on, and then the threads end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_close(pool: *mut unhang_pool) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(pool, "pool") }?.0.close())
}

/// Closes the pool, cancels its maps, and drops the jobs that have not started. It only signals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_cancel(pool: *mut unhang_pool) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(pool, "pool") }?.0.cancel())
}

/// Waits until the submitted jobs are done and, if the pool is closed with no live map, its threads
/// are gone. On one of those it returns at once.
///
/// A stopped map has `stop_timeout_ms` (1 s with `UNHANG_ZERO`), counted from its stop. After that
/// its threads are reported on stderr, and the wait succeeds without them.
///
/// After a cancel, `UNHANG_TIMEOUT` names the threads, and the census shows them as stuck.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_wait(
    pool: *mut unhang_pool,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        // SAFETY: the caller's pointer is NULL or valid.
        unsafe { handle(pool, "pool") }?.0.wait(timeout)
    })
}

/// Fills `stats` with the pool's line of the census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_stats(
    pool: *mut unhang_pool,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe { write_stats(stats, &handle(pool, "pool")?.0.stats()?) })
}

/// Closes the pool, and waits as `unhang_pool_wait` does for up to `stop_timeout_ms`.
///
/// Submitted jobs are finished all the same, and live maps keep the threads. A worker that is still
/// in cancelled work is reported on stderr, and cleans up when it returns. A job may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_pool_free(pool: *mut unhang_pool) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(pool) }
}

/// On a pool's thread, which of its workers this is, counted from 0. Elsewhere -1.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_worker_index() -> i64 {
    call_or(-1, || {
        Ok(pool::worker_index().map_or(-1, |index| index as i64))
    })
}
