//! The shape of the tree. A parent is always the lower rank, so the lowest one left is the root.

use crate::lifeline::wire::RankSet;

/// How many of the lowest ranks are tried although nothing is known of them.
const BLIND_TRIES: usize = 4;

/// A rank's parent, grandparent and so on, up to rank 0.
pub fn ancestors(rank: u32, fan_out: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(rank), move |rank| Some(rank.checked_sub(1)? / fan_out)).skip(1)
}

/// The rank that `rank` calls, so that no leaf is watched by its parent alone. Siblings pair up.
pub fn witness(rank: u32, world_size: u32, fan_out: u32) -> Option<u32> {
    let is_leaf = u64::from(rank) * u64::from(fan_out) + 1 >= u64::from(world_size);
    let place = rank.checked_sub(1).filter(|_| is_leaf)? % fan_out;
    let is_last = place + 1 == fan_out || rank + 1 == world_size;
    if place == 0 {
        ancestors(rank, fan_out).nth(1).filter(|_| is_last)
    } else {
        (place % 2 == 1 || is_last).then(|| rank - 1)
    }
}

/// The ranks that `rank` may attach to, the best first.
pub fn candidates(
    rank: u32,
    fan_out: u32,
    last_parent: Option<u32>,
    known: impl Iterator<Item = u32>,
    gone: &RankSet,
) -> Vec<u32> {
    let present = RankSet::all(rank).without(gone);
    let mut candidates = Vec::new();
    let blind = present.iter().take(BLIND_TRIES);
    for candidate in last_parent
        .into_iter()
        .chain(ancestors(rank, fan_out))
        .chain(known)
        .chain(blind)
    {
        if present.contains(candidate) && !candidates.contains(&candidate) {
            candidates.push(candidate);
        }
    }
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_thousand_ranks_are_three_hops_from_the_root() {
        assert_eq!(ancestors(16_383, 32).collect::<Vec<_>>(), [511, 15, 0]);
        assert_eq!(ancestors(0, 32).count(), 0);
    }

    #[test]
    fn the_lowest_rank_that_is_left_becomes_the_root() {
        let gone = RankSet::all(2);
        assert!(candidates(2, 2, Some(0), [0, 1].into_iter(), &gone).is_empty());
        assert_eq!(
            candidates(4, 2, Some(1), [0, 1, 3].into_iter(), &gone),
            [3, 2]
        );
    }
}
