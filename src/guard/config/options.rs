//! What a caller can give a guard.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::Result;
use crate::rank::Rank;

/// A function that the guard runs at most once, on the thread that leaves it.
pub struct Hook {
    pub(crate) run: Box<dyn FnOnce() -> Result<()> + Send>,
    /// Tells that nested guards were given the same hook.
    pub(crate) identity: Option<[u64; 2]>,
    /// Whether any failure skips it, even under a disabled guard or in an earlier hook.
    pub(crate) needs_success: bool,
}

impl Hook {
    /// Wraps a closure.
    pub fn new(run: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self {
            run: Box::new(run),
            identity: None,
            needs_success: false,
        }
    }

    /// A `clean` that could hang after a failure, and so hide it.
    pub(crate) fn after_success(run: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self {
            needs_success: true,
            ..Self::new(run)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookKind {
    Clean,
    Abort,
    OnFailure,
    /// Runs on a library thread of every rank, once the cause is settled.
    Dump,
}

/// What the deadline does when it passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDeadline {
    /// End the process.
    Exit,
    /// Only say so.
    Report,
}

/// Carries each rank's card, a short line of ASCII, to the other ranks.
pub trait Rendezvous: Send + Sync {
    /// Offers this rank's card, in place of any earlier one. It runs on the thread that enters the
    /// guard. The card is empty if this rank will have no lifeline.
    fn publish(&self, card: &str) -> Result<()>;

    /// A rank's card, or `None` if it is not there yet. It runs on a thread of the library's.
    fn lookup(&self, rank: u32) -> Result<Option<String>>;
}

/// What the collective engine can tell about this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probe {
    /// How many collectives it has started.
    pub collectives: Option<u64>,
    /// A finished rank for which it is waiting in a collective.
    pub waiting_for: Option<u32>,
}

/// Where this rank is in one process group's order of collectives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// The same on all members, and never used for another group.
    pub name: String,
    /// How many it has called or queued. Sends and receives do not count.
    pub entered: u64,
    /// The number, from 1, of the oldest that the trainer is blocked on, or 0.
    pub awaited: u64,
}

/// One look at the engine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub probe: Probe,
    pub groups: Vec<Group>,
    /// The calls on those of the groups that came with their members.
    pub record: crate::calls::Record,
}

/// A guard's hooks and limits. What is left unset comes from an `UNHANG_` variable, or the default.
#[derive(Default)]
#[non_exhaustive]
pub struct Options {
    /// Tears the process group down after success.
    pub clean: Option<Hook>,
    /// Tears it down after a failure, once no rank holds the exit.
    pub abort: Option<Hook>,
    /// Runs first after a failure, as a protected section.
    pub on_failure: Option<Hook>,
    /// More hooks, which run after those three.
    pub(crate) hooks: Vec<(HookKind, Hook)>,
    /// Prints every thread's stack. Its argument says whether the process is about to end.
    pub print_stacks: Option<Arc<dyn Fn(bool) + Send + Sync>>,
    /// Keeps a stall from calling `print_stacks`.
    pub(crate) no_stall_stacks: bool,
    /// Flushes buffered output before the guard ends the process.
    pub flush: Option<Arc<dyn Fn() + Send + Sync>>,
    /// Asks the engine where this rank is.
    pub probe: Option<Arc<dyn Fn() -> Probe + Send + Sync>>,
    /// As `probe`, with the groups too if its argument asks for them.
    pub(crate) sampler: Option<Arc<dyn Fn(bool) -> Sample + Send + Sync>>,
    /// How long a rank has to notice another's failure (1 s).
    pub grace: Option<Duration>,
    /// How long it then has to unwind (10 s).
    pub deadline: Option<Duration>,
    /// How long a protected section holds the exit after a failure (10 minutes).
    pub protect: Option<Duration>,
    /// How long no rank may advance before the guard says where they are (5 minutes).
    pub stall_report: Option<Duration>,
    /// How long before that fails the job (never).
    pub stall_timeout: Option<Duration>,
    /// How long `clean` may take, once every rank has finished, before a report (1 minute).
    pub finish_report: Option<Duration>,
    /// How long before that fails the job (10 minutes).
    pub finish_timeout: Option<Duration>,
    /// How long entering waits for the other ranks (3 s).
    pub join: Option<Duration>,
    /// How long a host may be silent before it is reported (60 s).
    pub unreachable: Option<Duration>,
    /// What the deadline does.
    pub on_deadline: Option<OnDeadline>,
    /// Makes [`OnDeadline::Report`] the default, as suits a notebook.
    pub interactive: bool,
    /// This process's rank, in place of the one detected.
    pub rank: Option<Rank>,
    /// Sets the lifeline up.
    pub rendezvous: Option<Arc<dyn Rendezvous>>,
    /// A shared directory that sets it up instead.
    pub rendezvous_directory: Option<PathBuf>,
    /// Keeps `UNHANG_RENDEZVOUS` from setting it up.
    pub(crate) ignores_directory: bool,
    /// Says that [`Guard::connect`](crate::guard::Guard::connect) will set it up.
    pub connect_later: bool,
    /// The lifeline's interfaces: names, starts of names or addresses, with commas between.
    pub network_interface: Option<String>,
    /// The lifeline's ports, such as `20000-20100`.
    pub ports: Option<String>,
    /// Signals that ask every rank to stop at one step.
    pub stop_signals: Vec<i32>,
    /// Where to write a failure's JSON report.
    pub report_path: Option<PathBuf>,
    /// What the ranks are numbered within, if that is not the whole job. Reports then say so.
    pub scope: Option<String>,
    /// Says that `abort` ends every rank with status 1, so that a follower gives 1 too.
    pub abort_ends_job: bool,
    /// Runs `on_failure` on a library thread if the trainer has not noticed a failure within its
    /// grace. The trainer may be anywhere meanwhile, and may hold any lock.
    pub save_when_stuck: bool,
}

/// An error on its way out of a guard.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Failure {
    /// What went wrong.
    pub message: String,
    /// Where, or nothing.
    pub traceback: String,
    /// The status to end with if the deadline passes, in place of 1.
    pub exit_status: Option<u8>,
    /// Whether the collective engine raised it, so that it may be the effect of another failure.
    pub is_from_engine: bool,
    /// Whether the caller sees to printing the traceback.
    pub is_printed: bool,
    /// Whether the message is only the error's type, and the next failure will describe it.
    pub is_undescribed: bool,
}

impl<T: Into<String>> From<T> for Failure {
    fn from(message: T) -> Self {
        Self {
            message: message.into(),
            ..Self::default()
        }
    }
}
