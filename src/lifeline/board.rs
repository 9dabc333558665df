//! What the job knows about itself. Each rank has a copy, and facts only ever grow.
//!
//! Posting is commutative and idempotent, so copies agree whatever the order of arrival, and a
//! mended connection simply sends everything again.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::RankSet;
use super::facts::{Cause, Fact, Holds, Position, StopRound};

/// A set of kinds of fact, one bit each.
pub type Topics = u16;
pub const ALL_TOPICS: Topics = (1 << 10) - 1;
/// These never wait to be batched: a conflict, and the cause.
pub const URGENT_TOPICS: Topics = 0b101;

#[derive(Clone, Debug, Default)]
pub struct Board {
    /// Why the ranks cannot share a lifeline.
    pub conflict: Option<String>,
    pub finisher: Option<(u64, Position)>,
    pub cause: Option<Cause>,
    pub holds: Holds,
    pub stop: Option<StopRound>,
    pub joined: RankSet,
    pub finished: RankSet,
    /// Those that know of the failure. Any cause or hold of their own was posted before.
    pub heard: RankSet,
    /// Those that have printed the cause.
    pub told: RankSet,
    /// Those that have left, or were lost.
    pub gone: RankSet,
    changed: Topics,
}

fn keep_least<T: Ord>(kept: &mut Option<T>, offered: T) -> bool {
    let is_less = kept.as_ref().is_none_or(|kept| offered < *kept);
    if is_less {
        *kept = Some(offered);
    }
    is_less
}

impl Board {
    pub fn post(&mut self, fact: Fact) {
        let (topic, is_news) = match fact {
            Fact::Conflict(why) => (0, keep_least(&mut self.conflict, why)),
            Fact::Finisher(time, position) => (1, self.absorb_finisher(time, position)),
            Fact::Cause(cause) => (2, keep_least(&mut self.cause, cause)),
            Fact::Holds(holds) => (3, self.absorb_holds(holds)),
            Fact::Stop(round) => (4, self.absorb_round(round)),
            Fact::Joined(ranks) => (5, self.joined.absorb(&ranks)),
            Fact::Finished(ranks) => (6, self.finished.absorb(&ranks)),
            Fact::Heard(ranks) => (7, self.heard.absorb(&ranks)),
            Fact::Told(ranks) => (8, self.told.absorb(&ranks)),
            Fact::Gone(ranks) => (9, self.gone.absorb(&ranks)),
        };
        self.changed |= Topics::from(is_news) << topic;
    }

    /// The facts on these topics. Sent in this order, a rank's cause and hold always arrive before
    /// word that it has heard or gone.
    pub fn facts(&self, topics: Topics) -> impl Iterator<Item = Fact> + '_ {
        let some = |ranks: &RankSet| (!ranks.is_empty()).then(|| ranks.clone());
        (0..Topics::BITS)
            .filter(move |topic| topics >> topic & 1 == 1)
            .filter_map(move |topic| match topic {
                0 => self.conflict.clone().map(Fact::Conflict),
                1 => self
                    .finisher
                    .clone()
                    .map(|(time, position)| Fact::Finisher(time, position)),
                2 => self.cause.clone().map(Fact::Cause),
                3 => (!self.holds.counts.is_empty()).then(|| Fact::Holds(self.holds.clone())),
                4 => self.stop.clone().map(Fact::Stop),
                5 => some(&self.joined).map(Fact::Joined),
                6 => some(&self.finished).map(Fact::Finished),
                7 => some(&self.heard).map(Fact::Heard),
                8 => some(&self.told).map(Fact::Told),
                9 => some(&self.gone).map(Fact::Gone),
                _ => None,
            })
    }

    /// The topics with news since the last call.
    pub fn take_changes(&mut self) -> Topics {
        std::mem::take(&mut self.changed)
    }

    /// Whether every rank that joined, and is still there, is among `ranks`.
    pub fn all_present_are_in(&self, ranks: &RankSet) -> bool {
        self.joined.without(&self.gone).without(ranks).is_empty()
    }

    /// Says that `rank` holds the exit for up to `limit_ms` from the failure, or no longer does.
    pub fn set_hold(&mut self, rank: u32, limit_ms: Option<u64>) {
        let entry = self
            .holds
            .counts
            .iter()
            .find(|(_, ranks)| ranks.contains(rank));
        let count = entry.map_or(0, |&(count, _)| count);
        let is_change = (count % 2 == 1) != limit_ms.is_some();
        if is_change || limit_ms > Some(self.holds.longest_ms) {
            let counts = vec![(count.saturating_add(is_change.into()), RankSet::of(rank))];
            self.post(Fact::Holds(Holds {
                counts,
                longest_ms: limit_ms.unwrap_or(0),
            }));
        }
    }

    /// The ranks that hold the exit.
    pub fn holders(&self) -> RankSet {
        let mut holders = RankSet::default();
        for (_, ranks) in self.holds.counts.iter().filter(|(count, _)| count % 2 == 1) {
            holders.absorb(ranks);
        }
        holders.without(&self.gone)
    }

    /// Each rank keeps the higher of its two counts.
    fn absorb_holds(&mut self, offered: Holds) -> bool {
        let mut by_count: BTreeMap<u64, RankSet> = BTreeMap::new();
        for (count, ranks) in self.holds.counts.iter().chain(&offered.counts) {
            by_count.entry(*count).or_default().absorb(ranks);
        }
        let mut higher = RankSet::default();
        let counts = by_count.into_iter().rev().filter_map(|(count, ranks)| {
            let ranks = ranks.without(&higher);
            higher.absorb(&ranks).then_some((count, ranks))
        });
        let merged = Holds {
            counts: counts.collect(),
            longest_ms: self.holds.longest_ms.max(offered.longest_ms),
        };
        std::mem::replace(&mut self.holds, merged) != self.holds
    }

    fn absorb_finisher(&mut self, time: u64, position: Position) -> bool {
        let order = |time: u64, at: &Position| (Reverse(at.collectives), time, at.rank);
        let is_news = self
            .finisher
            .as_ref()
            .is_none_or(|(known, at)| order(time, &position) < order(*known, at));
        if is_news {
            self.finisher = Some((time, position));
        }
        is_news
    }

    fn absorb_round(&mut self, offered: StopRound) -> bool {
        match &mut self.stop {
            Some(round) if round.number > offered.number => false,
            Some(round) if round.number == offered.number => {
                let before = (round.highest, round.verdict);
                round.highest = round.highest.max(offered.highest);
                round.verdict = round.verdict.max(offered.verdict);
                round.answered.absorb(&offered.answered)
                    | (before != (round.highest, round.verdict))
            }
            older => {
                *older = Some(offered);
                true
            }
        }
    }
}
