//! The guard's failure path, and the cause that it leaves.

use std::ffi::c_char;

use super::boundary::{call, call_or};
use super::guard::{optional, required, unhang_guard};
use super::last_error;
use super::pointers::{self, SizedStruct};
use super::status::{UNHANG_UNKNOWN, unhang_status};
use crate::guard::{self, CauseKind, Failure, Outcome};
use crate::{Error, Result, Status};

/// The exit status of the rank that failed.
pub const UNHANG_EXIT_FAILED: i32 = 1;
/// The exit status of a rank that followed it. The guard turns a follower's `exit(1)` into this.
pub const UNHANG_EXIT_FOLLOWED: i32 = 75;
/// The exit status after `stall_timeout`, a proven deadlock, or a `clean` that never returned.
pub const UNHANG_EXIT_STALLED: i32 = 124;

/// A failure flag: the engine raised it, so it may be the effect of another failure. The wording of
/// Gloo and NCCL is recognised without it.
pub const UNHANG_ERROR_FROM_ENGINE: u32 = 1;
/// A failure flag: the caller sees to printing the traceback.
pub const UNHANG_ERROR_PRINTED: u32 = 2;
/// A failure flag: only arm, tell and print, as the stack has yet to unwind. Fail again afterwards.
pub const UNHANG_ERROR_UNWINDING: u32 = 4;
/// A failure flag: as `UNHANG_ERROR_UNWINDING`, before any code that describes the error has run.
/// The message is only its type's name, which is the cause if no description comes within 2 s.
pub const UNHANG_ERROR_UNDESCRIBED: u32 = 8;

/// A cause: an error left a rank's guard.
pub const UNHANG_CAUSE_ERROR: i32 = 1;
/// A cause: the engine gave an error, and nothing explains it better.
pub const UNHANG_CAUSE_ENGINE: i32 = 2;
/// A cause: a rank's process ended without a word.
pub const UNHANG_CAUSE_LOST: i32 = 3;
/// A cause: a host has stopped answering, and the steps have stopped too.
pub const UNHANG_CAUSE_UNREACHABLE: i32 = 4;
/// A cause: no rank advanced within `stall_timeout`.
pub const UNHANG_CAUSE_STALL: i32 = 5;
/// A cause: a rank finished while others waited for its next collective.
pub const UNHANG_CAUSE_UNEVEN: i32 = 6;
/// A cause: every rank finished, and a `clean` hook never returned.
pub const UNHANG_CAUSE_TEARDOWN: i32 = 7;
/// A cause: ranks are blocked in different calls at one place in a group's order.
pub const UNHANG_CAUSE_MISMATCH: i32 = 8;
/// A cause: ranks wait for each other in a cycle.
pub const UNHANG_CAUSE_DEADLOCK: i32 = 9;
/// A cause: a rank's launcher has ended, and `UNHANG_ON_ORPHAN` is `exit`.
pub const UNHANG_CAUSE_ORPHANED: i32 = 10;

/// cbindgen:ignore
const _: () = assert!(
    guard::EXIT_FAILED == UNHANG_EXIT_FAILED
        && guard::EXIT_FOLLOWED == UNHANG_EXIT_FOLLOWED
        && guard::EXIT_STALLED == UNHANG_EXIT_STALLED
        && CauseKind::Error as i32 == UNHANG_CAUSE_ERROR
        && CauseKind::Engine as i32 == UNHANG_CAUSE_ENGINE
        && CauseKind::Lost as i32 == UNHANG_CAUSE_LOST
        && CauseKind::Unreachable as i32 == UNHANG_CAUSE_UNREACHABLE
        && CauseKind::Stall as i32 == UNHANG_CAUSE_STALL
        && CauseKind::Uneven as i32 == UNHANG_CAUSE_UNEVEN
        && CauseKind::Teardown as i32 == UNHANG_CAUSE_TEARDOWN
        && CauseKind::Mismatch as i32 == UNHANG_CAUSE_MISMATCH
        && CauseKind::Deadlock as i32 == UNHANG_CAUSE_DEADLOCK
        && CauseKind::Orphaned as i32 == UNHANG_CAUSE_ORPHANED
);

/// An error on its way out of a guard.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_failure {
    /// `sizeof(unhang_failure)`.
    pub size: usize,
    /// What went wrong.
    pub message: *const c_char,
    /// Where, or NULL. Only the rank that failed first prints it.
    pub traceback: *const c_char,
    /// The status to end with if the deadline passes, from 1 to 255, in place of 1.
    pub exit_status: i32,
    /// `UNHANG_ERROR_` flags.
    pub flags: u32,
}

/// The failure that ended the job. All but `is_local` and `exit_status` is the same on every rank.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_cause {
    /// `sizeof(unhang_cause)`, set by the caller.
    pub size: usize,
    /// An `UNHANG_CAUSE_` value. Later releases may add more.
    pub kind: i32,
    /// The rank at fault.
    pub rank: i32,
    /// How many steps it had taken, or `UNHANG_UNKNOWN`.
    pub step: i64,
    /// 1 if the error was raised on this rank.
    pub is_local: i32,
    /// The status with which this rank should end.
    pub exit_status: i32,
    /// The host of the rank at fault.
    pub host: [c_char; 256],
    /// The error's text.
    pub message: [c_char; 4096],
    /// The one line that every rank prints.
    pub summary: [c_char; 4608],
}

// SAFETY: `repr(C)`, `size` first, no padding, and valid when zeroed.
unsafe impl SizedStruct for unhang_failure {}
// SAFETY: as above.
unsafe impl SizedStruct for unhang_cause {}

/// The failure path. It arms the deadline, tells the other ranks, prints the error, runs
/// `on_failure`, cancels read-ahead, waits until no rank holds the exit, and runs `abort`.
///
/// Hooks run on this thread, and its own sections end. It gives `UNHANG_OK` with the deadline still
/// armed, so go on to exit, or disarm. On a guard that has been left it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_fail(
    guard: *mut unhang_guard,
    message: *const c_char,
) -> unhang_status {
    // SAFETY: a live handle or NULL, and a C string or NULL.
    call(|| unsafe { required(guard)?.fail(pointers::message(message)) })
}

/// `unhang_guard_fail` with more to say. A NULL guard fails every open one, or gives
/// `UNHANG_UNAVAILABLE` if none is active.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_fail_with(
    guard: *mut unhang_guard,
    failure: *const unhang_failure,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers.
        let (guard, given) =
            unsafe { (optional(guard), pointers::read_struct(failure, "failure")?) };
        let early = UNHANG_ERROR_UNWINDING | UNHANG_ERROR_UNDESCRIBED;
        let known = UNHANG_ERROR_FROM_ENGINE | UNHANG_ERROR_PRINTED | early;
        pointers::flags(given.flags.into(), known.into(), "failure->flags")?;
        // SAFETY: C strings or NULL.
        let (message, traceback) = unsafe {
            (
                pointers::message(given.message),
                pointers::text(given.traceback),
            )
        };
        let failure = Failure {
            message,
            traceback: traceback.unwrap_or_default(),
            exit_status: Some(given.exit_status as u8).filter(|&status| status != 0),
            is_from_engine: given.flags & UNHANG_ERROR_FROM_ENGINE != 0,
            is_printed: given.flags & UNHANG_ERROR_PRINTED != 0,
            is_undescribed: given.flags & UNHANG_ERROR_UNDESCRIBED != 0,
        };
        match (guard, given.flags & early != 0) {
            (Some(guard), true) => guard.raise(failure),
            (Some(guard), false) => guard.fail(failure),
            (None, true) => guard::raise(failure),
            (None, false) => guard::fail(failure),
        }
    })
}

/// `UNHANG_FAILED`, with the cause as the message, if another rank has failed, or else `UNHANG_OK`.
///
/// Like a step, it tells the guard that the trainer has noticed. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_guard_check() -> unhang_status {
    call(guard::check)
}

/// Fills `cause`, or gives `UNHANG_UNAVAILABLE` if nothing has failed. A NULL guard is the active one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_cause(
    guard: *mut unhang_guard,
    cause: *mut unhang_cause,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers.
        let guard = unsafe { pointers::out(cause, "cause").map(|_| optional(guard)) }?;
        let outcome = guard.map_or_else(|| Ok(guard::outcome()), guard::Guard::outcome)?;
        let outcome = outcome.ok_or(Error::fixed(Status::Unavailable, "nothing has failed"))?;
        // SAFETY: the caller's struct.
        unsafe { write_cause(cause, &outcome) }
    })
}

/// Gives 1, and fills `cause`, if this thread's last error stands for the job's failure, or else 0.
///
/// That is so after `UNHANG_FAILED` from a step, a check or the end of a guard, on the rank that
/// failed too, and after `UNHANG_CANCELLED` once another rank has failed. It never waits, and leaves
/// the last error as it is. A binding raises its `PeerFailed` exactly then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_last_error_cause(cause: *mut unhang_cause) -> i32 {
    call_or(0, || {
        let error = last_error::get();
        let Some(outcome) = error.as_ref().and_then(Error::detail::<Outcome>) else {
            return Ok(0);
        };
        // SAFETY: the caller's struct.
        unsafe { write_cause(cause, outcome) }.map(|()| 1)
    })
}

unsafe fn write_cause(cause: *mut unhang_cause, outcome: &Outcome) -> Result<()> {
    let found = &outcome.cause;
    let filled = unhang_cause {
        size: 0,
        kind: found.kind as i32,
        rank: found.rank as i32,
        step: found.step.map_or(UNHANG_UNKNOWN.into(), |step| step as i64),
        is_local: outcome.is_local.into(),
        exit_status: outcome.exit_status,
        host: pointers::text_field(&found.host),
        message: pointers::text_field(&found.message),
        summary: pointers::text_field(&found.summary()),
    };
    // SAFETY: the caller's struct.
    unsafe { pointers::write_struct(cause, "cause", filled) }
}

/// Ends the deadline that a failure armed, and leaves the lifeline. With no failure it does nothing.
/// A NULL guard is the active one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_disarm(guard: *mut unhang_guard) -> unhang_status {
    // SAFETY: a live handle or NULL.
    call(|| match unsafe { optional(guard) } {
        Some(guard) => guard.disarm(),
        None => {
            guard::disarm();
            Ok(())
        }
    })
}
