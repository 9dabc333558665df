//! Finds what is the matter with a job. Each rule says only what the evidence shows.

use super::evidence::{Absence, Evidence, Silence, union};
use super::finding::{Finding, Kind, absent, subject};
use super::item::{Item, Phase, stage_name};
use super::places::{line_in, line_of};
use super::{ends, waits};
use crate::lifeline::RankSet;

/// The first rule that applies gives the finding.
const RULES: [fn(&Evidence) -> Option<Finding>; 10] = [
    failed,
    silent,
    slow,
    healthy,
    ends::awaited,
    ends::not_joined,
    ends::tearing_down,
    waiting,
    starved,
    ends::kept_alive,
];

impl Finding {
    pub(super) fn of(evidence: &Evidence) -> Self {
        let found = RULES.iter().find_map(|rule| rule(evidence));
        found.unwrap_or_else(|| unknown(evidence))
    }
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
