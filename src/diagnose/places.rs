//! Where a rank's trainer is, in the few words that a finding has room for. They are not escaped.

use super::evidence::Evidence;
use super::fold::place;
use super::item::Item;
use super::waits::Side;
use crate::calls::CallState;
use crate::inspect::Frame;

/// The innermost of the user's frames, such as "train.py:27 in load".
pub fn line_in(frames: &[Frame]) -> Option<String> {
    frames.iter().rfind(|frame| !frame.is_library).map(place)
}

pub fn line_of(evidence: &Evidence, rank: u32) -> Option<String> {
    let mut trainers = evidence.each(|item| match item {
        Item::Threads(hash, threads) if threads.is_trainer() => Some(hash),
        _ => None,
    });
    let (wanted, _) = trainers.find(|(_, ranks)| ranks.contains(rank))?;
    let line = evidence.items.iter().find_map(|(item, _)| match item {
        Item::Stack(hash, stack) if hash == wanted => line_in(&stack.frames),
        _ => None,
    });
    // A rank that spins in its call has no frames.
    line.or_else(|| {
        evidence.items.iter().find_map(|(item, ranks)| match item {
            Item::Site(frame) if ranks.contains(rank) => Some(place(frame)),
            _ => None,
        })
    })
}

/// Where its call was made. A rank that has left the call is no longer at that line.
pub fn site_of(evidence: &Evidence, side: &Side) -> Option<String> {
    let is_there = side.call.state == CallState::Blocked;
    let rank = side.ranks.iter().next().filter(|_| is_there);
    (side.call.site.clone()).or_else(|| line_of(evidence, rank?))
}
