//! What happens at the process's exit: submitted jobs are finished, then read-ahead is cancelled
//! and given one short deadline. A long wait names its jobs and shows where they are.
//! A forked child has its own registry, so it waits only for its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::listing::{Entry, snapshot};
use super::threads::STOP_TIMEOUT;
use super::{State, current, stopping};
use crate::os::fork::PerProcess;
use crate::os::{at_exit, output};
use crate::sync::{clean_up, plain};
use crate::{Deadline, Error, Result, Status};

pub(crate) const EXITING: Error = Error::fixed(Status::Cancelled, "the process is exiting");

/// How often an exit that waits for jobs looks at what keeps them.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// After this many looks it says what it is waiting for, and then again at long intervals.
const REPORT_AFTER_LOOKS: u32 = 4;
const REPORT_EVERY_LOOKS: u32 = 600;

#[derive(Default)]
struct Exit {
    is_armed: AtomicBool,
    is_by_worker: AtomicBool,
    is_waiting: AtomicBool,
    waiting: Mutex<Waiting>,
}

/// A wait for jobs, which may be spread over many calls.
#[derive(Clone, Copy, Default)]
struct Waiting {
    since_last_look: Duration,
    looks: u32,
    /// The looks in a row that found no job running.
    idle_looks: u32,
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

/// Whether the exit is held up by a job. It says so itself, so no other report need.
pub(crate) fn is_waiting_for_jobs() -> bool {
    EXIT.get().is_waiting.load(Ordering::SeqCst)
}

/// Called before a wait returns `Cancelled`. When a worker's `exit` is the cause, `main` must not
/// run on to an exit of its own, which would race with that one and replace its status.
fn hold_main_thread() {
    if EXIT.get().is_by_worker.load(Ordering::SeqCst) && at_exit::is_main_thread() {
        loop {
            std::thread::park();
        }
    }
}

/// `error`, for a wait to return.
pub(crate) fn deliver(error: Error) -> Error {
    if error.status() == Status::Cancelled {
        current::note_cancellation();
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
        // Jobs go first, as one may need its prefetcher or its map to finish.
        let _ = finish_jobs(Duration::MAX);
        stopping::cancel_read_ahead(&EXITING);
        // What is known to be stuck has had its deadline and its report.
        let is_news = |entry: &Entry| entry.stats().state != State::Stuck;
        if let Err(stuck) = stopping::wait_for_some_threads(STOP_TIMEOUT, is_news) {
            output::warn(&format!("stuck: {stuck}; exiting anyway"));
        }
        // A mapped function may have submitted one on its way out.
        let _ = finish_jobs(Duration::MAX);
        exit.is_armed.store(false, Ordering::SeqCst);
    });
}

/// As [`super::wait_for_jobs`], for a program that is ending and has no more use for its maps.
///
/// If no job can start for a second, the maps that hold their workers are cancelled, and after
/// another all read-ahead is. The time adds up over calls that time out.
pub fn finish_jobs(timeout: Duration) -> Result<()> {
    let start = Instant::now();
    let shared = || plain::lock(&EXIT.get().waiting);
    let mut waiting = std::mem::take(&mut *shared());
    loop {
        let slice = LOOK_EVERY.min(timeout.saturating_sub(start.elapsed()));
        let outcome = stopping::wait_for_jobs(slice);
        (EXIT.get().is_waiting).store(outcome.is_err(), Ordering::SeqCst);
        let Err(busy) = outcome else {
            return Ok(());
        };
        waiting.since_last_look += slice;
        if waiting.since_last_look >= LOOK_EVERY {
            waiting.look();
        }
        if start.elapsed() >= timeout {
            *shared() = waiting;
            return Err(busy);
        }
    }
}

impl Waiting {
    fn look(&mut self) {
        let all = snapshot();
        let is_idle = !all.iter().any(|it| it.object.is_running_a_job());
        self.since_last_look = Duration::ZERO;
        self.looks += 1;
        self.idle_looks = if is_idle { self.idle_looks + 1 } else { 0 };
        match self.idle_looks {
            0 => {}
            1 => (all.iter()).for_each(|it| it.object.make_way_for_jobs(&EXITING)),
            // A mapped function may itself be waiting for a prefetcher.
            _ => stopping::cancel_read_ahead(&EXITING),
        }
        if self.looks % REPORT_EVERY_LOOKS == REPORT_AFTER_LOOKS {
            let is_busy = |it: &&Arc<Entry>| !it.object.wait_for_jobs(Deadline::Now);
            all.iter().filter(is_busy).for_each(|it| self.report(it));
        }
    }

    fn report(&self, pool: &Entry) {
        let jobs = match pool.stats().queued {
            0 => return,
            1 => "a job".to_owned(),
            count => format!("{count} jobs"),
        };
        let (seconds, name) = ((LOOK_EVERY * self.looks).as_secs(), &pool.name);
        let stacks = pool.object.busy_threads_in_words();
        output::warn(&format!(
            "the exit has waited {seconds} s for {jobs} of pool {name:?}. Ctrl-C gives up.{stacks}"
        ));
    }
}
