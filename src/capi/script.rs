//! The two ends of a script that a runner guards as a whole: its start-up, and its exit.

use std::ffi::c_char;
use std::time::Duration;

use super::boundary::call;
use super::pointers;
use super::rank::{self, unhang_rank_info};
use super::status::unhang_status;
use crate::guard::startup;
use crate::{Deadline, Error};

/// A flag of `unhang_script_ended`: had the script gone on, it might have made a process group.
pub const UNHANG_SCRIPT_MAY_MAKE_GROUP: u64 = 1;

/// Says that this rank is about to wait for the others at c10d's TCP store, for at most `timeout_ms`.
///
/// Until the lifeline is whole, a library thread then reports the ranks that fail or do not come. A
/// NULL `host` stands for `MASTER_ADDR` and `MASTER_PORT`, and a NULL `rank` is detected. It does
/// nothing without an active guard, or after the process's first group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_startup_begin(
    host: *const c_char,
    port: i32,
    rank: *const unhang_rank_info,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: each pointer is NULL, or as described.
        let (host, rank) = unsafe { (pointers::text(host), rank::read(rank)?) };
        let port = u16::try_from(port)
            .map_err(|_| Error::invalid(format!("port is {port}; pass one from 0 to 65535")))?;
        let timeout = pointers::limit(timeout_ms, "timeout_ms")?.unwrap_or(Duration::MAX);
        startup::begin(host.map(|host| (host, port)), rank, timeout);
        Ok(())
    })
}

/// Says that the wait is over: with a group, after `unhang_guard_connect`, or else with an error.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_startup_end(has_group: i32) -> unhang_status {
    call(|| {
        startup::end(has_group != 0);
        Ok(())
    })
}

/// Says that the script has ended, and that only its threads and exit handlers are left.
///
/// A rank that they keep alive is then reported as exiting. If the guard has failed on this rank
/// before the lifeline was whole, a library thread tells the others through the store, and holds the
/// exit meanwhile. Only with `UNHANG_SCRIPT_MAY_MAKE_GROUP` does it wait for ranks that have yet to come.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_script_ended(flags: u64) -> unhang_status {
    call(|| {
        pointers::flags(flags, UNHANG_SCRIPT_MAY_MAKE_GROUP, "flags")?;
        startup::script_ended(flags != 0);
        Ok(())
    })
}

/// Waits for that thread, as `exit` does and `_exit` does not. It may give `UNHANG_TIMEOUT`.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_script_wait_until_told(timeout_ms: i64) -> unhang_status {
    call(|| {
        startup::wait_until_told(Deadline::after(pointers::timeout(
            timeout_ms,
            "timeout_ms",
        )?))
    })
}
