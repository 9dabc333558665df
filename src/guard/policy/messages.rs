//! All that passes between the policy and whoever drives it.

use std::time::{Duration, Instant};

use super::sections::OpenSection;
use crate::Deadline;
use crate::guard::config::{Failure, Limits, Sample};
use crate::lifeline::{Cause, CauseKind, Death, KillCounts, LastWords, News, Position, RankSet};
use crate::rank::Rank;

/// What the clocks and the process show at the moment of an event.
#[derive(Clone, Copy, Debug)]
pub struct Readings {
    pub now: Instant,
    /// Microseconds since 1970.
    pub time_us: u64,
    pub steps: u64,
    /// How many calls to the engine have been recorded, if any are.
    pub recorded_calls: Option<u64>,
    pub has_lifeline: bool,
    /// Whether everything that was to be printed or filed has been.
    pub is_written: bool,
    /// Whether an `on_failure` hook has yet to run.
    pub has_save_to_make: bool,
    /// Whether one that another thread may run has yet to, or is running there.
    pub has_stuck_save: bool,
    /// Whether the exit waits for a pool's jobs, which has words of its own.
    pub exit_waits_for_jobs: bool,
    /// Whether a dump hook has yet to run, or is running.
    pub has_dump_to_write: bool,
    pub term_is_waiting: bool,
    pub interrupt_is_waiting: bool,
}

/// What asking the whole job has shown.
#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    /// A mismatch or a deadlock that nothing can break any more.
    pub proof: Option<CauseKind>,
    /// Whether ranks wait for others that are elsewhere.
    pub is_absence: bool,
    /// The ranks to look at, and the first one's host.
    pub ranks: RankSet,
    pub host: String,
    pub summary: String,
    /// For how long those ranks have neither moved nor worked.
    pub still_for: Duration,
    /// The whole answer, if it has the stacks.
    pub report: Option<String>,
}

#[derive(Debug)]
pub enum Event {
    /// Something may have changed: the time, the readings or the replicas.
    Tick,
    /// The guard's own thread looks for trouble. It names a neighbour that is unreachable.
    Check(Option<(u32, String)>),
    /// The innermost guard's limits have changed.
    Configure(Limits),
    /// This rank starts over, for a lifeline with this guard number.
    Connect(Rank, u32),
    /// A new job begins while the last one's `clean` still runs. Its sections stay open.
    StartOver,
    News(News),
    /// Somebody is asking how far this rank has come.
    Asked,
    Examined(Diagnosis),
    /// The engine was looked at, then.
    Sampled(Sample, Instant),
    /// This rank makes no more collectives on this group, or on any in the sample.
    LeaveGroups(Sample, Option<String>),
    OpenSection(u64, OpenSection),
    CloseSection(u64),
    /// This thread has left its sections, even if nothing was unwound.
    LeaveSections(i64),
    /// A stop signal of this name has come.
    StopRequested(String),
    /// The answer to [`Action::DivertSteps`]: the count, which no step can now pass unasked.
    StepsDiverted(u64),
    /// A signal of this name has come that tells a program to end, and the program handles it.
    Signalled(String),
    /// The same, where the handler is the engine's.
    EngineSignalled(String),
    /// Another rank has failed at start-up, and this one is to end of it.
    FailedAtStartup(Cause),
    /// The launcher, which this describes, has ended.
    Orphaned(String),
    /// The script has ended well. Its threads and exit handlers have yet to.
    ScriptEnded,
    /// The last open guard was left normally.
    Finish,
    /// An error of this rank's has reached a guard.
    Raise(Failure),
    /// A worker of this name has died, which is behind the error that comes next.
    WorkerDied(String, Death),
    /// A signal ends this process as soon as the controls allow.
    Dying(Box<LastWords>),
    /// The answer to [`Action::CountKills`], if this rank can tell.
    KillsCounted(Option<Death>),
    /// The trainer has learnt of the failure, if there is one.
    Notice,
    /// The trainer is on the failure path.
    Unwind,
    /// `on_failure` is over, and the trainer waits to run `abort`.
    Unwound,
    /// The last guard is gone after success, or the failure was disarmed.
    End,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Say(String),
    /// Say this, and then what may keep ranks from meeting.
    SayWhyAbsent(String),
    WriteErrorFile(Cause),
    WriteReport(Cause),
    /// Compare a lost rank's counts with the kernel's.
    CountKills(KillCounts),
    PrintStacks,
    CancelReadAhead(String),
    /// Run `on_failure` on another thread than the trainer's.
    SaveForTrainer,
    /// Say what has kept this process alive for this long since its script ended.
    ReportExiting(Duration),
    /// Run the dump hooks.
    Dump,
    /// Look at the engine. Listing its groups may be slow, so that is done only on request.
    Probe {
        wants_groups: bool,
    },
    DivertSteps,
    LookUp(Vec<u32>),
    StartSurvey(u32),
    AnswerSurvey {
        origin: u32,
        number: u32,
        here: Position,
    },
    /// Have these ranks run their `print_stacks` hooks.
    AskForStacks(RankSet),
    /// Ask the whole job, as `unhang status` does, and answer with [`Event::Examined`].
    Examine {
        with_stacks: bool,
    },
    /// The process is about to end: flush its output, and print the stacks if it is stuck.
    PrepareExit {
        is_stuck: bool,
    },
}

/// What must hold of the process from now on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Controls {
    /// When it is ended, whatever it is doing.
    pub exit_at: Deadline,
    pub exit_status: i32,
    pub diverts_steps: bool,
    pub holds_term: bool,
    pub holds_interrupt: bool,
    /// In a process that a signal is about to end: whether it has said and waited all that it must.
    pub may_die: Option<bool>,
}
