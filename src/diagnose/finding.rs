//! The conclusion: which ranks to look at, and why. It says only what the evidence shows.

use super::evidence::{Absence, Evidence, Silence, union};
use super::item::{Item, Phase, stage_name};
use super::places::{line_in, line_of};
use super::waits;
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

/// The first rule that applies gives the finding.
const RULES: [fn(&Evidence) -> Option<Finding>; 8] = [
    failed, silent, slow, healthy, starting, exiting, waiting, starved,
];

impl Finding {
    pub(super) fn of(evidence: &Evidence) -> Self {
        let found = RULES.iter().find_map(|rule| rule(evidence));
        found.unwrap_or_else(|| unknown(evidence))
    }

    fn new(kind: Kind, ranks: RankSet, summary: String) -> Self {
        Self {
            kind,
            ranks,
            proven: false,
            summary,
        }
    }
}

/// The ranks, and the form of the verb that agrees with them.
fn subject(ranks: &RankSet, one: &str, many: &str) -> String {
    format!("{ranks} {}", if ranks.len() == 1 { one } else { many })
}

fn absent(evidence: &Evidence, is_meant: impl Fn(&Silence) -> bool) -> Option<RankSet> {
    let meant = evidence.absences.iter().filter(|it| is_meant(&it.why));
    Some(union(meant.map(|it| &it.ranks))).filter(|ranks| !ranks.is_empty())
}

fn failed(evidence: &Evidence) -> Option<Finding> {
    evidence.progress().find_map(|(at, _)| match &at.phase {
        Phase::Failed(rank, cause) => {
            let summary = format!("the job has failed: {cause}");
            Some(Finding::new(Kind::Failed, RankSet::of(*rank), summary))
        }
        _ => None,
    })
}

fn silent(evidence: &Evidence) -> Option<Finding> {
    let ranks = absent(evidence, |why| matches!(why, Silence::Silent(_)))?;
    let reason = evidence.absences.iter().find_map(|absence| match absence {
        Absence {
            ranks: whose,
            why: Silence::Silent(Some(why)),
        } => Some(match *whose == ranks {
            true => format!(": {why}"),
            false => format!("; for {whose}, {why}"),
        }),
        _ => None,
    });
    let summary = subject(&ranks, "does not answer", "do not answer") + &reason.unwrap_or_default();
    Some(Finding::new(Kind::Silent, ranks, summary))
}

fn slow(evidence: &Evidence) -> Option<Finding> {
    let slow = evidence.pace.as_ref()?.slow()?;
    (evidence.advancing.covers(evidence.world_size))
        .then(|| Finding::new(Kind::Slow, slow.ranks.clone(), slow.summary(line_in)))
}

fn healthy(evidence: &Evidence) -> Option<Finding> {
    let remark = evidence
        .pace
        .as_ref()
        .map(|it| format!(", {}", it.remark()));
    let summary = format!("every rank advances{}", remark.unwrap_or_default());
    (evidence.advancing.covers(evidence.world_size))
        .then(|| Finding::new(Kind::Healthy, RankSet::default(), summary))
}

/// Ranks that advance do not wait for one that has not joined: it only lacks a lifeline.
fn starting(evidence: &Evidence) -> Option<Finding> {
    let ranks = absent(evidence, |why| *why == Silence::NotJoined)?;
    let summary = subject(&ranks, "has not joined the job", "have not joined the job");
    (!evidence.has_begun()).then(|| Finding::new(Kind::Starting, ranks, summary))
}

fn exiting(evidence: &Evidence) -> Option<Finding> {
    let ranks = evidence.answered();
    let summary =
        subject(&ranks, "has finished, and is", "have finished, and are") + " still there";
    let is_over = (evidence.progress()).all(|(at, _)| at.phase == Phase::Finished)
        && absent(evidence, |why| *why != Silence::Finished).is_none();
    (is_over && !ranks.is_empty()).then(|| Finding::new(Kind::Exiting, ranks, summary))
}

fn waiting(evidence: &Evidence) -> Option<Finding> {
    let found = evidence.waits()?;
    Some(Finding {
        kind: match found.kind {
            waits::Kind::Absent => Kind::Absent,
            waits::Kind::Mismatch => Kind::Mismatch,
            waits::Kind::Deadlock => Kind::Deadlock,
            waits::Kind::Engine => Kind::Engine,
        },
        ranks: found.ranks.clone(),
        proven: found.is_proven,
        summary: found.summary(|rank| line_of(evidence, rank)),
    })
}

/// With no word from the engine, the ranks that wait for data are the likely end of all waits.
fn starved(evidence: &Evidence) -> Option<Finding> {
    let waiters = || {
        evidence.each(|item| match item {
            Item::Threads(_, threads) if threads.is_trainer() => threads.waits_for.as_ref(),
            _ => None,
        })
    };
    let ranks = union(waiters().map(|(_, ranks)| ranks));
    let (first, rest) = (ranks.iter().next()?, evidence.answered().without(&ranks));
    let (stage, _) = waiters().find(|(_, ranks)| ranks.contains(first))?;
    let at = line_of(evidence, first).map(|line| format!(" at {line}"));
    let summary = format!(
        "{} for {}{}, while {} elsewhere",
        subject(&ranks, "waits", "wait"),
        stage_name(stage),
        at.unwrap_or_default(),
        subject(&rest, "is", "are"),
    );
    (evidence.calls.is_none() && evidence.advancing.is_empty() && !rest.is_empty())
        .then(|| Finding::new(Kind::Absent, ranks, crate::text::one_line(&summary)))
}

fn unknown(evidence: &Evidence) -> Finding {
    let summary = match &evidence.advancing {
        none if none.is_empty() => "no rank was seen to advance".to_owned(),
        some => format!("only {} seen to advance", subject(some, "was", "were")),
    };
    Finding::new(Kind::Unknown, RankSet::default(), summary)
}
