//! The conclusion: which ranks to look at, and why.

use super::evidence::{Evidence, Silence, union};
use crate::lifeline::RankSet;

/// What is the matter with a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Its kind.
    pub kind: Kind,
    /// The ranks to look at, never their victims.
    pub ranks: RankSet,
    /// Whether they can never go on. Only a mismatch or a deadlock is ever proven.
    pub proven: bool,
    /// One line.
    pub summary: String,
}

/// The kinds of finding, which docs/finding-a-hang.md explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Healthy,
    Absent,
    Mismatch,
    Deadlock,
    Engine,
    Slow,
    Silent,
    Starting,
    Exiting,
    Failed,
    Unknown,
}

impl Kind {
    /// As JSON has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Absent => "absent",
            Self::Mismatch => "mismatch",
            Self::Deadlock => "deadlock",
            Self::Engine => "engine",
            Self::Slow => "slow",
            Self::Silent => "silent",
            Self::Starting => "starting",
            Self::Exiting => "exiting",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
        }
    }
}

impl Finding {
    pub(super) fn new(kind: Kind, ranks: RankSet, summary: String) -> Self {
        Self {
            kind,
            ranks,
            proven: false,
            summary,
        }
    }
}

/// The ranks, and the form of the verb that agrees with them.
pub(super) fn subject(ranks: &RankSet, one: &str, many: &str) -> String {
    format!("{ranks} {}", if ranks.len() == 1 { one } else { many })
}

pub(super) fn absent(evidence: &Evidence, is_meant: impl Fn(&Silence) -> bool) -> Option<RankSet> {
    let meant = evidence.absences.iter().filter(|it| is_meant(&it.why));
    Some(union(meant.map(|it| &it.ranks))).filter(|ranks| !ranks.is_empty())
}
