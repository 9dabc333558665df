//! The guard round a program that knows nothing of it. It lasts until `MPI_Finalize`, or the exit.
//!
//! Other ranks may have no guard, so it makes no collective. It never calls `MPI_Abort`: a rank ends
//! as its program would have ended it, with the same status.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::engine::{Caller, Engine, Place};
use super::names::Names;
use crate::guard::{self, Failure, Guard, Hook, Limits, Options};
use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::{output, process, signals};
use crate::{Deadline, Result, Status, env, rank};

const UNFINALIZED: &str =
    "the program exited without calling MPI_Finalize (UNHANG_ALLOW_UNFINALIZED=1 allows that)";
const ALLOW_UNFINALIZED: [&str; 3] = [
    "UNHANG_ALLOW_UNFINALIZED",
    "OMPI_MCA_orte_allowed_exit_without_sync",
    "PRTE_MCA_prte_allowed_exit_without_sync",
];
const SLICE: Duration = Duration::from_millis(2);
/// For how long the program's own calls go on looking for ranks that have not joined.
const LONGEST_SEARCH: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
enum Life {
    #[default]
    Unguarded,
    Plain {
        _guard: Guard,
        is_nested: bool,
    },
    OnMpi(Arc<Job>),
    Over,
}

struct Job {
    guard: Guard,
    caller: Caller,
    names: Arc<Names>,
    limits: Limits,
    size: usize,
    began: Instant,
    next_search: Monitor<Instant>,
    /// Whether the program has called `MPI_Finalize`. `exit` leaves the guard too.
    is_finalizing: Arc<AtomicBool>,
}

static LIFE: PerProcess<Monitor<Life>> = PerProcess::new();

fn job() -> Option<Arc<Job>> {
    match &*LIFE.get().lock() {
        Life::OnMpi(job) => Some(Arc::clone(job)),
        _ => None,
    }
}

/// Enters the guard, unless that has been done.
pub fn enter() -> Result<()> {
    if matches!(*LIFE.get().lock(), Life::Unguarded) {
        let is_nested = guard::is_active();
        let guard = Guard::new(Options {
            connect_later: true,
            // A script, or a program that ends by `exec`, would look lost to the other ranks.
            ignores_directory: true,
            ..Options::default()
        })?;
        *LIFE.get().lock() = Life::Plain {
            _guard: guard,
            is_nested,
        };
        // Handlers that are added later run earlier, and one of them may call MPI_Finalize.
        process::on_exit(at_exit);
        if !is_nested {
            process::on_thread_exit(step_aside);
        }
    }
    Ok(())
}

/// Ends the guard, with no hook. After `pthread_exit` in main, its threads would keep the process.
fn step_aside() {
    let _dropped_outside_the_lock = std::mem::replace(&mut *LIFE.get().lock(), Life::Over);
}

/// Whether the guard waits for MPI to start.
pub fn awaits_mpi() -> bool {
    matches!(*LIFE.get().lock(), Life::Plain { .. })
}

/// Connects the ranks, on the thread that has started MPI.
pub fn connect(engine: Arc<dyn Engine>, place: &Place, library: &str) -> Result<()> {
    warn_of_the_wrong_launcher(place, library);
    signals::find_engines_handler(c"PMPI_Init");
    // A job on another engine may start an MPI of one rank by the way, and keeps its own lifeline.
    let is_alone = place.world_size == 1;
    if is_alone
        && matches!(
            *LIFE.get().lock(),
            Life::Plain {
                is_nested: true,
                ..
            }
        )
    {
        step_aside();
        return Ok(());
    }
    let caller = Caller::this_thread(Arc::clone(&engine));
    let names = Arc::new(Names::new(caller.clone(), place.rank));
    let limits = Limits::from_variables(&Options::default())?;
    let is_finalizing = Arc::new(AtomicBool::new(false));
    let (is_due, published) = (Arc::clone(&is_finalizing), Arc::clone(&names));
    let finalize = move || {
        if is_due.load(SeqCst) {
            published.withdraw();
            drop(
                engine
                    .finalize()
                    .inspect_err(|why| output::warn(why.message())),
            );
        }
        Ok(())
    };
    let has_directory = env::variable("UNHANG_RENDEZVOUS").is_some();
    let has_finish_timeout = env::variable("UNHANG_FINISH_TIMEOUT").is_some();
    let guard = Guard::new(Options {
        rank: Some(place.as_rank()?),
        rendezvous: (!has_directory).then(|| Arc::clone(&names) as _),
        clean: Some(Hook::new(finalize)),
        join: Some(Duration::ZERO),
        // Libraries do their last work in MPI_Finalize, and it waits for jobs that were spawned.
        finish_timeout: (!has_finish_timeout).then_some(Duration::MAX),
        ..Options::default()
    })?;
    let job = Arc::new(Job {
        guard,
        caller,
        names,
        limits,
        size: place.members.len(),
        began: Instant::now(),
        next_search: Monitor::new(Instant::now()),
        is_finalizing,
    });
    let first = std::mem::replace(&mut *LIFE.get().lock(), Life::OnMpi(Arc::clone(&job)));
    drop(first);
    let patience = Deadline::after(limits.join);
    while job.lacks_ranks(Deadline::after(SLICE)) && !patience.has_passed() {
        job.names.serve();
    }
    Ok(())
}

fn warn_of_the_wrong_launcher(place: &Place, library: &str) {
    if let Ok(launched) = rank::detect()
        && let Some(size @ 2..) = launched.world_size
        && place.world_size == 1
        && !launched.source.starts_with("RANK")
    {
        output::warn(&format!(
            "the launcher started {size} ranks ({}), but the program's MPI sees only this one; \
             the program uses {library}, so start it with that MPI's mpirun",
            launched.source
        ));
    }
}

impl Job {
    fn lacks_ranks(&self, deadline: Deadline) -> bool {
        (self.guard.wait_for_lifeline(deadline)).is_err_and(|why| why.status() == Status::Timeout)
    }
}

/// Looks for late ranks, ever more seldom, from one of the program's calls. False once it is over.
pub fn search() -> bool {
    let Some(job) = job() else { return false };
    let (now, age) = (Instant::now(), job.began.elapsed());
    if now < *job.next_search.lock() {
        return true;
    }
    *job.next_search.lock() = now + age / 16;
    job.names.serve();
    age < LONGEST_SEARCH && job.lacks_ranks(Deadline::Now)
}

/// Stands in for `MPI_Finalize`, or gives false to leave it to MPI.
///
/// In a job that has failed, the real one could hang, so it is not called.
pub fn finalize() -> bool {
    let Some(job) = job().filter(|job| !job.caller.is_finalized()) else {
        return false;
    };
    job.is_finalizing.store(true, SeqCst);
    let _ = job.guard.finish();
    match job.guard.outcome() {
        Ok(Some(outcome)) if !outcome.is_local => {
            process::flush_stdio();
            process::exit_now(outcome.exit_status)
        }
        Ok(Some(_)) => true,
        _ => job.caller.is_finalized(),
    }
}

/// Whether a rank that has been in `MPI_Finalize` for so long should keep away from the launcher.
///
/// Open MPI's can deadlock if it has to end a job while ranks wait for it there. The wait outlasts a
/// proof of a mismatch, and no more, as a rank inside a guard of its own never says that it is there.
pub fn should_wait_in_finalize(waited: Duration) -> bool {
    let limit = |job: Arc<Job>| match job.limits.deadlock {
        Duration::MAX => LONGEST_PAUSE,
        proof => proof.saturating_add(LONGEST_PAUSE),
    };
    job().is_some_and(|job| waited < limit(job)) && guard::is_ahead_of_others()
}

fn at_exit(status: i32) {
    let Some(job) = job().filter(|_| status == 0) else {
        return;
    };
    let is_allowed = ALLOW_UNFINALIZED.iter().any(|name| {
        let value = env::variable(name);
        value.is_some_and(|it| !["0", "false", "no", "off"].contains(&it.to_lowercase().as_str()))
    });
    if job.size == 1 || is_allowed || job.caller.is_finalized() || job.is_finalizing.load(SeqCst) {
        return;
    }
    let _ = guard::fail(Failure {
        is_printed: guard::failing_since().is_some(),
        ..UNFINALIZED.into()
    });
    // MPICH's launcher now ends the job with status 0, which is right only if every rank is doing
    // the same. So any that is not gets the time to end first, with the status of a follower.
    if guard::outcome().is_some_and(|outcome| outcome.cause.message == UNFINALIZED) {
        let Limits {
            grace, deadline, ..
        } = job.limits;
        let pause = grace.saturating_mul(2).clamp(deadline / 4, deadline / 2);
        std::thread::sleep(pause.min(LONGEST_PAUSE));
    }
}
