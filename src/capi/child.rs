//! What a rank's child, such as a loader's worker, calls so that the rank can stop in good order.

use super::boundary::call;
use super::status::unhang_status;
use crate::os::{follow, signals};
use crate::{Error, Result};

fn process_id(rank_pid: i64) -> Result<i32> {
    let pid = i32::try_from(rank_pid).ok().filter(|&pid| pid > 0);
    pid.ok_or_else(|| {
        Error::invalid(format!(
            "rank_pid is {rank_pid}; pass the rank's process id"
        ))
    })
}

/// Makes this process ignore `signals`, unless the rank, its parent or itself sends them.
///
/// Launchers send a stop signal to a rank's children too, which the rank needs until it has saved.
/// Pass what `unhang_stop_signals` gave in the rank. Block them while the child is started: this
/// unblocks them on the calling thread. Call it again after installing a handler for one. Forked
/// children keep the behaviour. It gives `UNHANG_INVALID` for a signal that cannot request a stop.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_child_ignore_signals(rank_pid: i64, signals: u64) -> unhang_status {
    call(|| {
        let mut listed = (1..=64).filter(|signal| signals >> (signal - 1) & 1 != 0);
        if let Some(unfit) = listed.find(|&signal| !signals::can_request_stop(signal)) {
            let name = signals::name(unfit);
            return Err(Error::invalid(format!(
                "signals holds {name}, which no process can ignore"
            )));
        }
        process_id(rank_pid).map(|pid| signals::ignore_unless_from(pid, signals))
    })
}

/// Ends this process with `_exit(1)` when the rank ends, however it ends, or at once if it has.
///
/// It starts a thread. Unlike `unhang_guard_adopt` it also serves a child of a fork server.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_child_exit_with(rank_pid: i64) -> unhang_status {
    call(|| follow::exit_with(process_id(rank_pid)?))
}
