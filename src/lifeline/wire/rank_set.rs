//! A set of ranks, kept as sorted ranges, so that "all but one of 16,384" is a few bytes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The ranges are half-open and sorted, and no two touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>")]
pub struct RankSet(Vec<(u32, u32)>);

impl From<Vec<(u32, u32)>> for RankSet {
    fn from(mut ranges: Vec<(u32, u32)>) -> Self {
        ranges.retain(|(start, end)| start < end);
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        ranks
            .into_iter()
            .map(|rank| (rank, rank.saturating_add(1)))
            .collect::<Vec<_>>()
            .into()
    }
}

impl<'a> FromIterator<&'a RankSet> for RankSet {
    fn from_iter<I: IntoIterator<Item = &'a RankSet>>(sets: I) -> Self {
        let ranges = sets.into_iter().flat_map(|set| &set.0);
        ranges.copied().collect::<Vec<_>>().into()
    }
}

impl RankSet {
    pub fn of(rank: u32) -> Self {
        Self::from_iter([rank])
    }

    pub fn all(world_size: u32) -> Self {
        vec![(0, world_size)].into()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    pub fn contains(&self, rank: u32) -> bool {
        self.end_of_range_with(rank).is_some()
    }

    fn end_of_range_with(&self, rank: u32) -> Option<u32> {
        let after = self.0.partition_point(|&(start, _)| start <= rank);
        Some(self.0[after.checked_sub(1)?].1).filter(|&end| rank < end)
    }

    /// No fewer bytes than it takes in a frame.
    pub fn size(&self) -> usize {
        5 + 10 * self.0.len()
    }

    pub fn covers(&self, world_size: u32) -> bool {
        self.0
            .first()
            .is_some_and(|&(start, end)| start == 0 && end >= world_size)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().flat_map(|&(start, end)| start..end)
    }

    /// Adds `other`, and says whether that was news.
    pub fn absorb(&mut self, other: &Self) -> bool {
        if other
            .0
            .iter()
            .all(|&(start, end)| self.end_of_range_with(start) >= Some(end))
        {
            return false;
        }
        *self = [&self.0[..], &other.0[..]].concat().into();
        true
    }

    pub fn among(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut kept = Vec::new();
        for &(mut start, end) in &self.0 {
            let first = other.0.partition_point(|&(_, hole_end)| hole_end <= start);
            for &(hole_start, hole_end) in other.0[first..].iter().take_while(|hole| hole.0 < end) {
                kept.push((start, hole_start));
                start = hole_end;
            }
            kept.push((start, end));
        }
        kept.into()
    }
}

/// "rank 3", or "ranks 0-510, 512-1023". A long list is cut, so that it fits on a line.
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RANGES_SHOWN: usize = 8;
        f.write_str(if self.len() == 1 { "rank" } else { "ranks" })?;
        for (index, &(start, end)) in self.0.iter().take(RANGES_SHOWN).enumerate() {
            write!(f, "{} {start}", if index == 0 { "" } else { "," })?;
            if end - start > 1 {
                write!(f, "-{}", end - 1)?;
            }
        }
        match self
            .0
            .iter()
            .skip(RANGES_SHOWN)
            .map(|(start, end)| end - start)
            .sum()
        {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [a, b] = [(); 2].map(|()| {
                (0..random.u32(0..30))
                    .map(|_| random.u32(0..24))
                    .collect::<BTreeSet<_>>()
            });
            let [mut ours, other] = [&a, &b].map(|set| set.iter().copied().collect::<RankSet>());
            assert!(ours.without(&other).iter().eq(a.difference(&b).copied()));
            assert!((0..26).all(|rank| ours.contains(rank) == a.contains(&rank)));
            assert_eq!(ours.covers(3), (0..3).all(|rank| a.contains(&rank)));
            assert_eq!(ours.absorb(&other), !b.is_subset(&a));
            assert!(ours.iter().eq(a.union(&b).copied()));
        }
    }

    #[test]
    fn it_is_shown_as_ranges_on_one_line() {
        assert_eq!(RankSet::of(7).to_string(), "rank 7");
        assert_eq!(
            RankSet::all(1024).without(&RankSet::of(511)).to_string(),
            "ranks 0-510, 512-1023"
        );
        let scattered: RankSet = (0..2000).step_by(2).collect();
        assert_eq!(
            scattered.to_string(),
            "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 992 more"
        );
    }
}
