//! The findings for the two ends of a job's life: ranks that have yet to start, or to exit.

use super::evidence::{Evidence, Silence, union};
use super::finding::{Finding, Kind, absent, subject};
use super::item::{Item, Life, Phase};
use super::places::line_of;
use crate::lifeline::RankSet;
use crate::text::one_line;

fn lives(evidence: &Evidence) -> impl Iterator<Item = (&Life, &RankSet)> {
    evidence.each(|item| match item {
        Item::Life(life) => Some(life),
        _ => None,
    })
}

/// The words for ranks that the others wait for.
pub fn not_started(ranks: &RankSet) -> String {
    subject(ranks, "has", "have") + " not reached init_process_group"
}

/// Ranks wait at start-up, and others have not come.
pub fn awaited(evidence: &Evidence) -> Option<Finding> {
    let waits = || {
        lives(evidence).filter_map(|(life, by)| match life {
            Life::Waiting {
                missing, trouble, ..
            } => Some((missing, trouble, by)),
            _ => None,
        })
    };
    let waiters = union(waits().map(|(.., by)| by));
    if waiters.is_empty() || !evidence.advancing.is_empty() {
        return None;
    }
    // Each has looked at another moment, and some not at all.
    let seen = waits().map(|it| it.0.clone()).filter(|it| !it.is_empty());
    let mut ranks = seen.reduce(|a, b| a.among(&b)).unwrap_or_default();
    let idle = (evidence.progress()).filter(|(at, _)| at.step == 0 && at.collectives.is_none());
    ranks.absorb(&union(idle.map(|(_, by)| by)));
    let ranks = ranks.without(&waiters);
    let trouble = waits().find_map(|(_, trouble, by)| Some((trouble.as_ref()?, by)));
    let line = ranks.iter().find_map(|rank| {
        let line = line_of(evidence, rank)?;
        Some(format!("rank {rank} is at {line}"))
    });
    let parts = [
        (!ranks.is_empty()).then(|| not_started(&ranks)),
        line,
        trouble.map(|(trouble, by)| format!("{by} {trouble}")),
    ];
    let summary = one_line(&Vec::from_iter(parts.into_iter().flatten()).join("; "));
    let ranks = match trouble {
        _ if !ranks.is_empty() => ranks,
        trouble => trouble?.1.clone(),
    };
    Some(Finding::new(Kind::Starting, ranks, summary))
}

/// Ranks that advance do not wait for one that has not joined: it only lacks a lifeline.
pub fn not_joined(evidence: &Evidence) -> Option<Finding> {
    let ranks = absent(evidence, |why| *why == Silence::NotJoined)?;
    let summary = subject(&ranks, "has not joined the job", "have not joined the job");
    (!evidence.has_begun()).then(|| Finding::new(Kind::Starting, ranks, summary))
}

/// Every rank has left its guard, and some are still tearing down.
pub fn tearing_down(evidence: &Evidence) -> Option<Finding> {
    let ranks = evidence.answered();
    let summary =
        subject(&ranks, "has finished, and is", "have finished, and are") + " still there";
    let is_over = (evidence.progress()).all(|(at, _)| at.phase == Phase::Finished)
        && absent(evidence, |why| *why != Silence::Finished).is_none();
    (is_over && !ranks.is_empty()).then(|| Finding::new(Kind::Exiting, ranks, summary))
}

/// Scripts have ended, and their processes have not.
pub fn kept_alive(evidence: &Evidence) -> Option<Finding> {
    let exiting = lives(evidence).filter(|(life, _)| matches!(life, Life::Exiting { .. }));
    let ranks = union(exiting.map(|(_, by)| by)).without(&evidence.advancing);
    let keeper = keeper(evidence, ranks.iter().next()?).map(|it| format!(": {it}"));
    let summary = format!(
        "{} exiting, and kept alive{}",
        subject(&ranks, "is", "are"),
        keeper.unwrap_or_default()
    );
    Some(Finding::new(Kind::Exiting, ranks, one_line(&summary)))
}

/// What the main thread runs or waits for, by Python's own steps of an exit.
fn keeper(evidence: &Evidence, rank: u32) -> Option<String> {
    if let Some(line) = line_of(evidence, rank) {
        return Some(format!("an exit handler is at {line}"));
    }
    let own = (evidence.items.iter()).filter(|(_, by)| by.contains(rank));
    let main = own.clone().find_map(|(item, _)| match item {
        Item::Threads(hash, threads) if threads.is_trainer() => Some(hash),
        _ => None,
    })?;
    let is_in = |file: &str| {
        own.clone().any(|(item, _)| {
            matches!(item, Item::Stack(hash, stack) if hash == main
                && stack.frames.iter().any(|it| it.file.as_ref().is_some_and(|it| it.ends_with(file))))
        })
    };
    let children = own.clone().find_map(|(item, _)| match item {
        Item::Life(Life::Exiting { children }) if !children.is_empty() => Some(children.join(", ")),
        _ => None,
    });
    let joins_a_child = is_in("multiprocessing/process.py");
    match children.filter(|_| joins_a_child) {
        Some(children) => Some(format!("it waits for a child, and has {children}")),
        None => is_in("/threading.py").then(|| "it waits for a thread that is no daemon".into()),
    }
}
