//! What happens at the process's exit: submitted jobs are finished, then read-ahead is cancelled
//! and given one short deadline. A forked child has its own registry, so it waits only for its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::threads::STOP_TIMEOUT;
use super::{State, current};
use crate::os::fork::PerProcess;
use crate::os::{at_exit, output};
use crate::sync::clean_up;
use crate::{Error, Status};

/// After this many seconds, an exit that waits for jobs says so.
const REPORT_AFTER_SECONDS: u32 = 60;

#[derive(Default)]
struct Exit {
    is_armed: AtomicBool,
    is_by_worker: AtomicBool,
}

static EXIT: PerProcess<Exit> = PerProcess::new();

/// Makes sure that the handler is still to come, also for work that a later exit handler starts.
pub(crate) fn arm() {
    if cfg!(loom) {
        return; // Loom's primitives do not outlive their model.
    }
    let is_armed = &EXIT.get().is_armed;
    if !is_armed.load(Ordering::SeqCst) && !is_armed.swap(true, Ordering::SeqCst) {
        is_armed.store(at_exit::register(handler), Ordering::SeqCst);
    }
}

/// Called before a wait returns `Cancelled`. When a worker's `exit` is the cause, `main` must not
/// run on to an exit of its own, which would race with that one and replace its status.
pub(crate) fn hold_main_thread() {
    if EXIT.get().is_by_worker.load(Ordering::SeqCst) && at_exit::is_main_thread() {
        loop {
            std::thread::park();
        }
    }
}

/// `error`, for a wait to return.
pub(crate) fn deliver(error: Error) -> Error {
    if error.status() == Status::Cancelled {
        hold_main_thread();
    }
    error
}

extern "C" fn handler() {
    clean_up(|| {
        let exit = EXIT.get();
        let is_by_worker = current::thread().is_some();
        exit.is_by_worker.store(is_by_worker, Ordering::SeqCst);
        current::abandon_work();
        finish_jobs();
        cancel_read_ahead();
        // What is known to be stuck has had its deadline and its report.
        let is_news = |entry: &super::Entry| entry.stats().state != State::Stuck;
        if let Err(stuck) = super::wait_for_some_threads(STOP_TIMEOUT, is_news) {
            output::warn(&format!("stuck: {stuck}; exiting anyway"));
        }
        exit.is_armed.store(false, Ordering::SeqCst);
    });
}

fn cancel_read_ahead() {
    super::cancel_read_ahead(&Error::fixed(Status::Cancelled, "the process is exiting"));
}

/// Jobs go first, as one may need its prefetcher or its map to finish.
fn finish_jobs() {
    let mut seconds = 0;
    while let Err(busy) = super::wait_for_jobs(Duration::from_secs(1)) {
        let pools = super::snapshot();
        if !pools.iter().any(|pool| pool.object.is_running_a_job()) {
            // Blocked maps hold the workers that the jobs are waiting for.
            cancel_read_ahead();
        }
        seconds += 1;
        if seconds == REPORT_AFTER_SECONDS {
            output::warn(&format!(
                "the exit is waiting, as {busy}; cancel a pool before exit to drop its jobs"
            ));
        }
    }
}
