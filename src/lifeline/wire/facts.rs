//! What ranks tell each other. These types are the wire format: add variants only at the end.

use serde::{Deserialize, Serialize};

use super::RankSet;
use super::death::Death;

const BULLETIN_LIMIT: usize = 16 << 10;

/// What ended the job. The values are those of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CauseKind {
    /// An error left a rank's guard.
    Error = 1,
    /// The collective engine gave an error, and nothing explains it better.
    Engine = 2,
    /// A rank's process ended without a word.
    Lost = 3,
    /// A host has stopped answering, and the steps have stopped too.
    Unreachable = 4,
    /// No rank advanced within `stall_timeout`.
    Stall = 5,
    /// A rank finished while others waited for its next collective.
    Uneven = 6,
    /// Every rank finished, and a `clean` hook never returned.
    Teardown = 7,
    /// Ranks are blocked in different calls at one place in a group's order.
    Mismatch = 8,
    /// Ranks wait for each other in a cycle.
    Deadlock = 9,
    /// A rank's launcher has ended, and the job was to end with it.
    Orphaned = 10,
}

/// The failure that ended the job. The least one wins, so the order of the fields matters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cause {
    /// Whether it looks like the effect of another failure, as a closed connection does.
    pub is_symptom: bool,
    /// Microseconds since 1970, on the reporter's clock.
    pub time_us: u64,
    /// The rank at fault.
    pub rank: u32,
    /// The rank that saw it.
    pub reporter: u32,
    /// What sort of failure it is.
    pub kind: CauseKind,
    /// The host of the rank at fault.
    pub host: String,
    /// How many steps that rank had taken, if that is known.
    pub step: Option<u64>,
    /// How many collectives that rank had started, if that is known.
    pub collectives: Option<u64>,
    /// The error's text.
    pub message: String,
    /// The end of the error's traceback, or nothing.
    pub traceback: String,
}

/// The death behind a cause. It starts as that does, so the same one wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Obituary {
    is_symptom: bool,
    time_us: u64,
    rank: u32,
    reporter: u32,
    /// The name of the rank's worker, if it is that which died.
    pub worker: Option<String>,
    pub death: Death,
}

impl Obituary {
    pub fn new(cause: &Cause, worker: Option<String>, death: Death) -> Self {
        Self {
            is_symptom: cause.is_symptom,
            time_us: cause.time_us,
            rank: cause.rank,
            reporter: cause.reporter,
            worker,
            death,
        }
    }

    pub fn is_of(&self, cause: &Cause) -> bool {
        (self.is_symptom, self.time_us, self.rank) == (cause.is_symptom, cause.time_us, cause.rank)
    }
}

/// Where a rank is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub rank: u32,
    pub host: String,
    pub step: u64,
    pub collectives: Option<u64>,
    pub label: String,
    pub is_protected: bool,
    pub is_finished: bool,
    /// How long ago it last advanced.
    pub idle_ms: u64,
}

/// One attempt to agree on a step to stop at.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StopRound {
    pub number: u32,
    pub answered: RankSet,
    /// The highest step count among those that answered.
    pub highest: u64,
    /// Given by rank 0 alone, so that there is only one.
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verdict {
    GoOn,
    StopAt(u64),
}

/// Which ranks hold the exit. Each counts up as it takes and drops its hold, so odd is holding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holds {
    /// Each count, from the highest down, with the ranks that are at it.
    pub counts: Vec<(u64, RankSet)>,
    /// The longest limit that any of them has had, from the failure.
    pub longest_ms: u64,
}

/// How long the hold with this count lasts, from the failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HoldLimit {
    pub count: u64,
    pub ms: u64,
}

/// A rank makes no more collectives on a group. The least one wins, so the order matters.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Departure {
    pub group: String,
    /// How many collectives it entered on that group.
    pub entered: u64,
    pub position: Position,
}

/// Words for another rank's log. The one with the highest number replaces the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bulletin {
    pub number: u64,
    pub reader: u32,
    pub text: String,
}

impl Bulletin {
    pub fn new(number: u64, reader: u32, text: &str) -> Self {
        let text = crate::text::cut(text.to_owned(), BULLETIN_LIMIT);
        Self {
            number,
            reader,
            text,
        }
    }
}

/// A part of a replica.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Conflict(String),
    /// Of the finished ranks, the first with the most collectives, and its time in microseconds.
    Finisher(u64, Position),
    Cause(Cause),
    Holds(Holds),
    Stop(StopRound),
    Joined(RankSet),
    Finished(RankSet),
    Heard(RankSet),
    Told(RankSet),
    Gone(RankSet),
    Lost(RankSet),
    Signalled(RankSet),
    Departures(Vec<Departure>),
    HoldLimits(Vec<(HoldLimit, RankSet)>),
    Bulletin(Bulletin),
    Obituary(Obituary),
    /// The ranks that had a section open after they had heard of the failure.
    Protected(RankSet),
    /// The ranks whose own errors have this likeness. The least likeness wins.
    Alike(u64, RankSet),
}

impl Fact {
    /// A cause of a kind that the first release lacks, as the stall that it would have seen.
    pub fn for_first_release(&self) -> Option<Self> {
        let Self::Cause(cause) = self else {
            return None;
        };
        let kind = CauseKind::Stall;
        (cause.kind > CauseKind::Teardown).then(|| {
            Self::Cause(Cause {
                kind,
                ..cause.clone()
            })
        })
    }

    /// The first release takes any other for garbage.
    pub fn is_of_first_release(&self) -> bool {
        use Fact::*;
        matches!(
            self,
            Conflict(_)
                | Finisher(..)
                | Cause(_)
                | Holds(_)
                | Stop(_)
                | Joined(_)
                | Finished(_)
                | Heard(_)
                | Told(_)
                | Gone(_)
        )
    }
}
