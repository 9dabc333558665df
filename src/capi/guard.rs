//! The guard: entering it, stepping, and leaving it.

use std::ffi::c_char;
use std::sync::Arc;

use super::boundary::{call, call_often, call_or};
use super::context::Context;
use super::guard_options::{self, Callbacks, unhang_guard_options, unhang_rendezvous};
use super::pointers;
use super::rank::{self, unhang_rank_info};
use super::rendezvous_poll;
use super::status::{UNHANG_OK, UNHANG_STOP, unhang_status};
use crate::guard::{self, Failure, Guard, Options, Step};
use crate::mpi::linked::Ownership;
use crate::os::signals;

/// Wraps the life of a process group. It runs `clean` or `abort`, never both.
pub struct unhang_guard {
    pub(super) guard: Guard,
    /// Keeps the context until the guard is freed, even once no hook is left to run.
    _context: Option<Arc<Context>>,
    _mpi: Option<Ownership>,
}

/// Reads the options, and makes the handle for the guard that `enter` gives.
pub(super) unsafe fn create(
    options: *const unhang_guard_options,
    guard: *mut *mut unhang_guard,
    enter: impl FnOnce(Options) -> crate::Result<(Guard, Option<Ownership>)>,
) -> crate::Result<()> {
    // SAFETY: the caller's pointers.
    let (out, (options, mut contexts)) = unsafe {
        (
            pointers::new_handle(guard, "guard")?,
            guard_options::read(options)?,
        )
    };
    let (guard, mpi) = enter(options)?;
    contexts.iter().for_each(|context| context.take());
    *out = pointers::into_handle(unhang_guard {
        guard,
        _context: contexts.pop(),
        _mpi: mpi,
    });
    Ok(())
}

/// The guard behind a handle that may be NULL.
pub(super) unsafe fn optional<'a>(guard: *mut unhang_guard) -> Option<&'a Guard> {
    // SAFETY: a live handle or NULL.
    unsafe { guard.as_ref() }.map(|handle| &handle.guard)
}

#[inline]
pub(super) unsafe fn required<'a>(guard: *mut unhang_guard) -> crate::Result<&'a Guard> {
    // SAFETY: a live handle or NULL.
    unsafe { pointers::handle(guard, "guard") }.map(|handle| &handle.guard)
}

fn status_of(step: Step) -> unhang_status {
    if step == Step::Stop {
        UNHANG_STOP
    } else {
        UNHANG_OK
    }
}

/// Enters a guard, and waits up to `join_ms` for the other ranks. The caller frees `*guard`.
///
/// Leave it with `unhang_guard_finish` or `unhang_guard_fail`. Inside it, `exit(0)` finishes and any
/// other status fails. If there can be no lifeline, it says why and works within this process.
///
/// A guard inside another joins it: its finish runs only its own `clean`, its failure fails the job,
/// and its limits apply while it is open. A hook with the same function and context as an outer one
/// is left to that one. A new guard after a failure disarms the old deadline, and one that another
/// thread enters during the last `clean` starts a job of its own.
///
/// Under `UNHANG_DISABLE=1` a guard only runs `clean`, on both paths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_new(
    options: *const unhang_guard_options,
    guard: *mut *mut unhang_guard,
) -> unhang_status {
    // SAFETY: the caller's pointers.
    call(|| unsafe { create(options, guard, |options| Ok((Guard::new(options)?, None))) })
}

/// Sets the lifeline up after entering, and waits up to `join_ms`. A NULL `rank` is detected.
///
/// A lifeline that is up with this rank and world size is kept. Trouble is printed, not returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_connect(
    guard: *mut unhang_guard,
    rank: *const unhang_rank_info,
    rendezvous: *const unhang_rendezvous,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers.
        let (guard, rank, callbacks) = unsafe {
            (
                required(guard)?,
                rank::read(rank)?,
                Callbacks::read(rendezvous)?,
            )
        };
        guard.connect(
            &rank.map_or_else(crate::rank::detect, Ok)?,
            Arc::clone(&callbacks) as _,
        )?;
        callbacks.context.take();
        Ok(())
    })
}

/// Waits until every rank has joined the lifeline.
///
/// Gives `UNHANG_TIMEOUT`, `UNHANG_FAILED` if the job failed first, `UNHANG_UNAVAILABLE` if there is
/// no lifeline, or `UNHANG_INVALID` if ranks claim one number or disagree on the world size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_lifeline(
    guard: *mut unhang_guard,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: a live handle or NULL.
        let guard = unsafe { required(guard) }?;
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        rendezvous_poll::during(timeout, |slice| guard.wait_for_lifeline(slice))
    })
}

/// Counts a step. All ranks must call it equally often if they use stop signals.
///
/// Gives `UNHANG_STOP` from the agreed stop step on, or `UNHANG_FAILED`, with the cause as the
/// message, once any rank has failed. After a signal or a failure it may wait for the other ranks,
/// for at most 10 s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_step(guard: *mut unhang_guard) -> unhang_status {
    rendezvous_poll::run();
    // SAFETY: a live handle or NULL.
    call_often(|| unsafe { required(guard) }?.step().map(status_of))
}

/// `unhang_guard_step` on the active guard, or `UNHANG_OK` without one.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_step() -> unhang_status {
    rendezvous_poll::run();
    call_often(|| guard::step().map(status_of))
}

/// Says where this rank is, such as "eval", for the stall report. NULL or "" clears it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_set_label(
    guard: *mut unhang_guard,
    label: *const c_char,
) -> unhang_status {
    // SAFETY: a live handle or NULL, and a C string or NULL.
    call(|| unsafe { required(guard)?.set_label(&pointers::text(label).unwrap_or_default()) })
}

/// `unhang_guard_set_label` on the active guard, or nothing without one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_set_label(label: *const c_char) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        guard::set_label(&unsafe { pointers::text(label) }.unwrap_or_default());
        Ok(())
    })
}

/// Has the kernel kill a child of this process when this process ends, however it ends.
///
/// That outlasts the guard. Any other `pid` gives `UNHANG_INVALID`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_adopt(guard: *mut unhang_guard, pid: i64) -> unhang_status {
    // SAFETY: a live handle or NULL.
    call(|| unsafe { required(guard) }?.adopt(pid))
}

/// The success path: waits for sections that are still open elsewhere, tells the other ranks, and
/// runs `clean` on this thread.
///
/// If `clean` or any rank has failed, it takes the failure path and gives `UNHANG_FAILED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_finish(guard: *mut unhang_guard) -> unhang_status {
    // SAFETY: a live handle or NULL.
    call(|| unsafe { required(guard) }?.finish())
}

/// Leaves the guard as a trainer that returned `status`: 0 finishes it, and any other fails it.
///
/// Gives the status for main to return: 0, `UNHANG_EXIT_FOLLOWED`, or that of this rank's failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_leave(guard: *mut unhang_guard, status: i32) -> i32 {
    call_or(guard::EXIT_FAILED, || {
        // SAFETY: a live handle or NULL.
        let guard = unsafe { required(guard) }?;
        let left = match status {
            0 => guard.finish(),
            _ => guard.fail(Failure {
                exit_status: Some(status as u8).filter(|&status| status != 0),
                // It is how a trainer in C passes on a failed step.
                is_printed: guard::failing_since().is_some(),
                ..format!("the trainer returned status {status}").into()
            }),
        };
        match guard.outcome() {
            Ok(Some(outcome)) => Ok(outcome.exit_status),
            Ok(None) => left.map(|()| status),
            // A forked child that returns from main says nothing about the job.
            Err(_) => Ok(status),
        }
    })
}

/// 1 if `rank` is known to have finished, or else 0. A NULL guard is the active one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_rank_finished(guard: *mut unhang_guard, rank: i32) -> i32 {
    // SAFETY: a live handle or NULL.
    let guard = unsafe { optional(guard) };
    let has_finished = |rank| {
        guard.map_or_else(
            || guard::has_finished(rank),
            |guard| guard.has_finished(rank),
        )
    };
    call_or(0, || Ok(u32::try_from(rank).is_ok_and(has_finished).into()))
}

/// 1 if a guard is open or its deadline still runs, or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_guard_active() -> i32 {
    call_or(0, || Ok(guard::is_active().into()))
}

/// The active guard's stop signals: bit N-1 is set for signal N.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_stop_signals() -> u64 {
    call_or(0, || {
        Ok(if guard::is_active() {
            signals::stops()
        } else {
            0
        })
    })
}

/// Has the active guard look at once for signal handlers that the program has installed.
///
/// A rank whose handler gets SIGINT, SIGTERM, SIGHUP, SIGUSR1 or SIGUSR2 before a failure is left
/// time to save. The guard looks when it is entered, and then every second.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_watch_signals() {
    call(|| {
        guard::watch_signals();
        Ok(())
    });
}

/// 1 if `UNHANG_DISABLE` turns guards into a pass-through, or else 0.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_guard_disabled() -> i32 {
    call_or(0, || guard::is_disabled().map(Into::into))
}

/// Frees a guard. One that is still open counts as finished, and runs no hook. It never disarms.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_free(guard: *mut unhang_guard) {
    // SAFETY: a live handle or NULL.
    unsafe { pointers::free(guard) }
}
