//! What the job knows about itself in one guard. Each rank has a replica, and facts only grow.
//!
//! Posting is commutative and idempotent, so replicas agree whatever the order of arrival, and a
//! mended connection simply sends everything again. There is no clock, socket or thread here,
//! and it may import only `wire`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::wire::{
    Bulletin, Card, Cause, Departure, Fact, HoldLimit, Holds, Obituary, Position, RankSet,
    StopRound,
};

const GROUP_LIMIT: usize = 1024;
/// Ranks whose guard numbers are further apart than this have nothing to do with each other.
pub const GENERATION_REACH: u32 = 8;

/// The kinds of fact, in the order in which they are sent. So what a rank posted about a signal, a
/// group, a cause or a hold always arrives before word that it has finished, heard or gone.
#[derive(Clone, Copy)]
pub enum Topic {
    Conflict,
    Signalled,
    Bulletin,
    Departures,
    Finisher,
    Obituary,
    Cause,
    Alike,
    Protected,
    HoldLimits,
    Holds,
    Stop,
    Joined,
    Finished,
    Heard,
    Told,
    Lost,
    Gone,
}

/// A set of topics, one bit each.
pub type Topics = u32;
pub const ALL_TOPICS: Topics = Topics::MAX;

impl Topic {
    pub const fn bit(self) -> Topics {
        1 << self as u32
    }
}

#[derive(Clone, Debug, Default)]
pub struct Replica {
    conflict: Option<String>,
    signalled: RankSet,
    bulletin: Option<Reverse<Bulletin>>,
    /// By the length of the group's name, then the name.
    departures: BTreeMap<(usize, String), Departure>,
    finisher: Option<(u64, Position)>,
    obituary: Option<Obituary>,
    cause: Option<Cause>,
    alike: Option<(u64, RankSet)>,
    protected: RankSet,
    hold_limits: Vec<(HoldLimit, RankSet)>,
    holds: Holds,
    stop: Option<StopRound>,
    joined: RankSet,
    finished: RankSet,
    heard: RankSet,
    told: RankSet,
    lost: RankSet,
    gone: RankSet,
    changed: Topics,
}

fn keep_least<T: Ord>(kept: &mut Option<T>, offered: T) -> bool {
    let is_less = kept.as_ref().is_none_or(|kept| offered < *kept);
    if is_less {
        *kept = Some(offered);
    }
    is_less
}

/// Leaves each rank under the highest of its keys, and says whether that was news.
fn keep_highest<K: Ord + Copy>(kept: &mut Vec<(K, RankSet)>, offered: &[(K, RankSet)]) -> bool {
    let mut by_key: BTreeMap<K, RankSet> = BTreeMap::new();
    for (key, ranks) in kept.iter().chain(offered) {
        by_key.entry(*key).or_default().absorb(ranks);
    }
    let mut higher = RankSet::default();
    let merged = by_key.into_iter().rev().filter_map(|(key, ranks)| {
        let ranks = ranks.without(&higher);
        higher.absorb(&ranks).then_some((key, ranks))
    });
    std::mem::replace(kept, merged.collect()) != *kept
}

fn key_of<K: Copy>(entries: &[(K, RankSet)], rank: u32) -> Option<K> {
    let entry = entries.iter().find(|(_, ranks)| ranks.contains(rank));
    entry.map(|&(key, _)| key)
}

impl Replica {
    pub fn post(&mut self, fact: Fact) {
        let (topic, is_news) = match fact {
            Fact::Conflict(why) => (Topic::Conflict, keep_least(&mut self.conflict, why)),
            Fact::Bulletin(it) => (Topic::Bulletin, keep_least(&mut self.bulletin, Reverse(it))),
            Fact::Signalled(ranks) => (Topic::Signalled, self.signalled.absorb(&ranks)),
            Fact::Departures(all) => (Topic::Departures, self.absorb_departures(all)),
            Fact::Finisher(time, at) => (Topic::Finisher, self.absorb_finisher(time, at)),
            Fact::Cause(cause) => (Topic::Cause, keep_least(&mut self.cause, cause)),
            Fact::Obituary(it) => (Topic::Obituary, keep_least(&mut self.obituary, it)),
            Fact::Alike(likeness, ranks) => (Topic::Alike, self.absorb_alike(likeness, ranks)),
            Fact::Protected(ranks) => (Topic::Protected, self.protected.absorb(&ranks)),
            Fact::HoldLimits(all) => (Topic::HoldLimits, keep_highest(&mut self.hold_limits, &all)),
            Fact::Holds(holds) => (Topic::Holds, self.absorb_holds(&holds)),
            Fact::Stop(round) => (Topic::Stop, self.absorb_round(round)),
            Fact::Joined(ranks) => (Topic::Joined, self.joined.absorb(&ranks)),
            Fact::Finished(ranks) => (Topic::Finished, self.finished.absorb(&ranks)),
            Fact::Heard(ranks) => (Topic::Heard, self.heard.absorb(&ranks)),
            Fact::Told(ranks) => (Topic::Told, self.told.absorb(&ranks)),
            Fact::Lost(ranks) => (Topic::Lost, self.lost.absorb(&ranks)),
            Fact::Gone(ranks) => (Topic::Gone, self.gone.absorb(&ranks)),
        };
        if is_news {
            self.changed |= topic.bit();
        }
    }

    /// What is known on these topics, in their order.
    pub fn facts(&self, topics: Topics) -> Vec<Fact> {
        let mut facts = Vec::new();
        let mut add = |topic: Topic, fact: &dyn Fn() -> Option<Fact>| {
            if topics & topic.bit() != 0 {
                facts.extend(fact());
            }
        };
        let some = |ranks: &RankSet| (!ranks.is_empty()).then(|| ranks.clone());
        add(Topic::Conflict, &|| {
            self.conflict.clone().map(Fact::Conflict)
        });
        add(Topic::Bulletin, &|| {
            self.bulletin().cloned().map(Fact::Bulletin)
        });
        add(Topic::Signalled, &|| {
            some(&self.signalled).map(Fact::Signalled)
        });
        add(Topic::Departures, &|| {
            let all = || Fact::Departures(self.departures.values().cloned().collect());
            self.has_departures().then(all)
        });
        add(Topic::Finisher, &|| {
            let (time, position) = self.finisher.clone()?;
            Some(Fact::Finisher(time, position))
        });
        add(Topic::Obituary, &|| {
            self.obituary.clone().map(Fact::Obituary)
        });
        add(Topic::Cause, &|| self.cause.clone().map(Fact::Cause));
        add(Topic::Alike, &|| {
            self.alike
                .clone()
                .map(|(likeness, ranks)| Fact::Alike(likeness, ranks))
        });
        add(Topic::Protected, &|| {
            some(&self.protected).map(Fact::Protected)
        });
        add(Topic::HoldLimits, &|| {
            (!self.hold_limits.is_empty()).then(|| Fact::HoldLimits(self.hold_limits.clone()))
        });
        add(Topic::Holds, &|| {
            (!self.holds.counts.is_empty()).then(|| Fact::Holds(self.holds.clone()))
        });
        add(Topic::Stop, &|| self.stop.clone().map(Fact::Stop));
        add(Topic::Joined, &|| some(&self.joined).map(Fact::Joined));
        add(Topic::Finished, &|| {
            some(&self.finished).map(Fact::Finished)
        });
        add(Topic::Heard, &|| some(&self.heard).map(Fact::Heard));
        add(Topic::Told, &|| some(&self.told).map(Fact::Told));
        add(Topic::Lost, &|| some(&self.lost).map(Fact::Lost));
        add(Topic::Gone, &|| some(&self.gone).map(Fact::Gone));
        facts
    }

    /// The topics with news since the last call.
    pub fn take_changes(&mut self) -> Topics {
        std::mem::take(&mut self.changed)
    }

    /// Why the ranks cannot share a lifeline.
    pub fn conflict(&self) -> Option<&str> {
        self.conflict.as_deref()
    }

    pub fn bulletin(&self) -> Option<&Bulletin> {
        self.bulletin.as_ref().map(|latest| &latest.0)
    }

    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    /// Whether the job has failed, or a rank has finished.
    pub fn is_ending(&self) -> bool {
        self.cause.is_some() || !self.finished.is_empty()
    }

    /// The death behind the cause, if there is one.
    pub fn obituary(&self) -> Option<&Obituary> {
        self.obituary
            .as_ref()
            .filter(|it| self.cause().is_some_and(|cause| it.is_of(cause)))
    }

    /// A likeness of errors, and the ranks that have raised such a one themselves.
    pub fn alike(&self) -> Option<&(u64, RankSet)> {
        self.alike.as_ref()
    }

    /// Those that had a section open after they had heard of the failure.
    pub fn protected(&self) -> &RankSet {
        &self.protected
    }

    /// Of the finished ranks, the first with the most collectives.
    pub fn finisher(&self) -> Option<&Position> {
        self.finisher.as_ref().map(|(_, position)| position)
    }

    pub fn stop(&self) -> Option<&StopRound> {
        self.stop.as_ref()
    }

    pub fn joined(&self) -> &RankSet {
        &self.joined
    }

    pub fn finished(&self) -> &RankSet {
        &self.finished
    }

    /// Those that know of the failure. Any cause or hold of their own was posted before.
    pub fn heard(&self) -> &RankSet {
        &self.heard
    }

    /// Those that have printed the cause.
    pub fn told(&self) -> &RankSet {
        &self.told
    }

    /// Those that have left, or were lost.
    pub fn gone(&self) -> &RankSet {
        &self.gone
    }

    /// Those that ended with no goodbye.
    pub fn lost(&self) -> &RankSet {
        &self.lost
    }

    /// Those that were sent a signal to end.
    pub fn signalled(&self) -> &RankSet {
        &self.signalled
    }

    /// Of the ranks that have left `group`, the one that entered the fewest collectives.
    pub fn departure(&self, group: &str) -> Option<&Departure> {
        self.departures.get(&(group.len(), group.to_owned()))
    }

    pub fn has_departures(&self) -> bool {
        !self.departures.is_empty()
    }

    /// Those that have joined, and are still there.
    pub fn present(&self) -> RankSet {
        self.joined.without(&self.gone)
    }

    pub fn all_present_are_in(&self, ranks: &RankSet) -> bool {
        self.present().without(ranks).is_empty()
    }

    /// Says that `rank` holds the exit for up to `limit_ms` from the failure, or no longer does.
    pub fn set_hold(&mut self, rank: u32, limit_ms: Option<u64>) {
        let count = key_of(&self.holds.counts, rank).unwrap_or(0);
        let stated = key_of(&self.hold_limits, rank).filter(|limit| limit.count == count);
        let count = count.saturating_add(match (count % 2 == 1, limit_ms) {
            (false, None) => return,
            (true, Some(_)) if stated.map(|limit| limit.ms) == limit_ms => return,
            (true, Some(_)) => 2,
            _ => 1,
        });
        if let Some(ms) = limit_ms {
            let limit = HoldLimit { count, ms };
            self.post(Fact::HoldLimits(vec![(limit, RankSet::of(rank))]));
        }
        self.post(Fact::Holds(Holds {
            counts: vec![(count, RankSet::of(rank))],
            longest_ms: limit_ms.unwrap_or(0),
        }));
    }

    fn holding(&self) -> impl Iterator<Item = (u64, RankSet)> {
        let odd = self.holds.counts.iter().filter(|(count, _)| count % 2 == 1);
        odd.map(|(count, ranks)| (*count, ranks.without(&self.gone)))
    }

    /// The ranks that hold the exit.
    pub fn holders(&self) -> RankSet {
        let holding: Vec<_> = self.holding().collect();
        holding.iter().map(|(_, ranks)| ranks).collect()
    }

    /// The longest limit of the holds that these ranks have now.
    pub fn longest_hold(&self, among: &RankSet) -> Option<Duration> {
        let mut longest = None;
        for (count, ranks) in self.holding() {
            let mut unstated = ranks.among(among);
            // A limit travels ahead of its count.
            for (limit, ranks) in self.hold_limits.iter().filter(|(l, _)| l.count >= count) {
                let rest = unstated.without(ranks);
                longest = longest.max((rest != unstated).then_some(limit.ms));
                unstated = rest;
            }
            // The first release neither states nor passes on a limit for each rank.
            longest = longest.max((!unstated.is_empty()).then_some(self.holds.longest_ms));
        }
        longest.map(Duration::from_millis)
    }

    fn absorb_alike(&mut self, likeness: u64, ranks: RankSet) -> bool {
        match &mut self.alike {
            Some((kept, _)) if *kept < likeness => false,
            Some((kept, all)) if *kept == likeness => all.absorb(&ranks),
            other => {
                *other = Some((likeness, ranks));
                true
            }
        }
    }

    fn absorb_holds(&mut self, offered: &Holds) -> bool {
        let is_longer = offered.longest_ms > self.holds.longest_ms;
        self.holds.longest_ms = self.holds.longest_ms.max(offered.longest_ms);
        keep_highest(&mut self.holds.counts, &offered.counts) | is_longer
    }

    fn absorb_departures(&mut self, offered: Vec<Departure>) -> bool {
        let mut is_news = false;
        for departure in offered {
            let key = (departure.group.len(), departure.group.clone());
            if self
                .departures
                .get(&key)
                .is_none_or(|kept| departure < *kept)
            {
                self.departures.insert(key.clone(), departure);
                let is_full = self.departures.len() > GROUP_LIMIT;
                let dropped = is_full.then(|| self.departures.pop_last()).flatten();
                is_news |= dropped.is_none_or(|(dropped, _)| dropped != key);
            }
        }
        is_news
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

/// A replica for this rank's guard, and one for each nearby guard number that it has heard of.
#[derive(Clone, Debug, Default)]
pub struct Replicas {
    generation: u32,
    own: Replica,
    others: BTreeMap<u32, Replica>,
}

impl Replicas {
    pub fn new(generation: u32) -> Self {
        Self {
            generation,
            ..Self::default()
        }
    }

    /// The number of this rank's guard.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn own(&self) -> &Replica {
        &self.own
    }

    pub fn own_mut(&mut self) -> &mut Replica {
        &mut self.own
    }

    /// The earliest first.
    pub fn others(&self) -> impl Iterator<Item = (u32, &Replica)> {
        self.others
            .iter()
            .map(|(&number, replica)| (number, replica))
    }

    pub fn of(&self, generation: u32) -> Option<&Replica> {
        if generation == self.generation {
            Some(&self.own)
        } else {
            self.others.get(&generation)
        }
    }

    /// All of them, this rank's own first.
    pub fn all_mut(&mut self) -> impl Iterator<Item = (u32, &mut Replica)> {
        let others = self
            .others
            .iter_mut()
            .map(|(&number, replica)| (number, replica));
        std::iter::once((self.generation, &mut self.own)).chain(others)
    }

    /// The ranks that are in any of these guards, as far as is known.
    pub fn present(&self) -> RankSet {
        let all = self.others.values().chain([&self.own]);
        let present: Vec<_> = all.map(Replica::present).collect();
        present.iter().collect()
    }

    /// Whether the card's owner is gone from the card's guard.
    pub fn has_left(&self, card: &Card) -> bool {
        self.of(card.generation)
            .is_some_and(|replica| replica.gone.contains(card.rank))
    }

    /// That guard's replica, which is made if need be, unless its number is out of reach.
    pub fn of_mut(&mut self, generation: u32) -> Option<&mut Replica> {
        match generation.abs_diff(self.generation) {
            0 => Some(&mut self.own),
            1..=GENERATION_REACH => Some(self.others.entry(generation).or_default()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merge(into: &mut Replica, from: &Replica) {
        from.facts(ALL_TOPICS)
            .into_iter()
            .for_each(|fact| into.post(fact));
    }

    #[test]
    fn the_longest_hold_shrinks_when_a_hold_ends_or_is_shortened() {
        let (mut holder, mut peer, all) = (Replica::default(), Replica::default(), RankSet::all(3));
        peer.set_hold(2, Some(20));
        for limit in [
            Some(600_000),
            None,
            Some(500),
            Some(900),
            Some(30),
            Some(10),
        ] {
            let stale = holder.clone();
            holder.set_hold(1, limit);
            merge(&mut peer, &holder);
            merge(&mut peer, &stale);
            assert_eq!(
                peer.longest_hold(&RankSet::of(1)),
                limit.map(Duration::from_millis)
            );
            assert_eq!(
                peer.longest_hold(&all),
                limit.max(Some(20)).map(Duration::from_millis)
            );
        }
        peer.post(Fact::Gone(RankSet::of(2)));
        assert_eq!(peer.longest_hold(&all), Some(Duration::from_millis(10)));
    }

    #[test]
    fn a_hold_that_came_through_the_first_release_has_the_longest_limit_so_far() {
        let (mut holder, mut peer) = (Replica::default(), Replica::default());
        holder.set_hold(1, Some(5));
        merge(&mut peer, &holder);
        holder.set_hold(1, Some(700));
        let relayed = holder
            .facts(ALL_TOPICS)
            .into_iter()
            .filter(Fact::is_of_first_release);
        relayed.for_each(|fact| peer.post(fact));
        assert_eq!(
            peer.longest_hold(&RankSet::of(1)),
            Some(Duration::from_millis(700))
        );
    }

    #[test]
    fn departures_keep_the_fewest_collectives_and_the_shortest_names_in_any_order() {
        let departure = |number: u64| Departure {
            group: (number / 2).to_string(),
            entered: 5 + number % 2,
            position: Position::default(),
        };
        for seed in 0..3 {
            let mut all: Vec<_> = (0..3000).map(departure).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut all);
            let mut replica = Replica::default();
            replica.post(Fact::Departures(all));
            for group in 0..1500 {
                let entered = replica
                    .departure(&group.to_string())
                    .map(|kept| kept.entered);
                assert_eq!(entered, (group < GROUP_LIMIT).then_some(5));
            }
        }
    }
}
