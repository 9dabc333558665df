//! Who waits for whom: from the ranks' records of their engine calls to a [`Finding`]. It is pure,
//! and its cost grows with the size of the records.
//!
//! Ranks are read at different moments, so one snapshot can show a cycle that never was. A proof
//! needs two in which its ranks' records are equal. Counts only grow, so those ranks were all in
//! that state at once, between the two. It may import `calls` and the lifeline's `RankSet`.

mod finding;
mod graph;
mod mismatch;
#[cfg(test)]
mod tests;
mod view;
mod wait;

pub use finding::{Finding, Kind, Side};
pub use view::Job;

use crate::calls::{Doubt, Doubts, Records};
use graph::{Graph, Rigour};
use mismatch::Mismatch;
use view::View;

/// What keeps the ranks waiting, or `None` if none waits.
///
/// Every rank must have been read for `before` earlier than any was read for `now`. With `before`,
/// only a call that is in both counts as a wait. Without it, nothing is proven, and a job that
/// advances has a finding too.
pub fn find(job: &Job, now: &Records, before: Option<&Records>) -> Option<Finding> {
    let mut view = View::new(job, now, before);
    let mismatches = mismatch::find(&view);
    // A mismatch that every member got past more likely means that one's record lacks a call.
    for passed in mismatches.iter().filter(|it| it.is_past) {
        view.distrust(passed.group);
    }
    let graph = Graph::new(&view, &mismatches);

    let proven = graph.stuck(Rigour::Proof);
    if let Some(mismatch) = mismatches.iter().find(|it| graph.holds(it, &proven)) {
        return Some(mismatch.finding(&view, Doubts::NONE));
    }
    let unproven = |mismatch: &Mismatch| {
        let doubts = mismatch.doubts(&view);
        let doubts = Some(doubts).filter(|doubts| !doubts.is_empty());
        mismatch.finding(&view, doubts.unwrap_or(Doubt::NotAllBlocked.into()))
    };
    graph
        .deadlock(&proven)
        .or_else(|| mismatches.iter().find(|it| it.is_open).map(unproven))
        .or_else(|| graph.deadlock(&graph.stuck(Rigour::Suspicion)))
        .or_else(|| graph.absent())
        // An engine may let a mismatch pass, and hang in a later call.
        .or_else(|| {
            mismatches
                .iter()
                .find(|it| graph.waits_on(it.group))
                .map(unproven)
        })
        .or_else(|| graph.engine())
}
