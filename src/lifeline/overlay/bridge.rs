//! Joins the lifelines of a run's guards, so that a rank that lags behind is still heard and missed.
//!
//! Rank 0 gives the run a random id, which each process keeps from guard to guard. Only ranks with
//! the same id are bridged, so another run that shares the rendezvous never is. A rank that enters a
//! guard calls the neighbours that it left behind, and a rank left behind looks for those that went.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::neighbour::Role;
use super::turn::Turn;
use crate::lifeline::replica::{ALL_TOPICS, GENERATION_REACH, Replica, Replicas};
use crate::lifeline::wire::{Card, Fact, Purpose, RankSet, Secret};
use crate::sync::plain::lock;

/// Lookups go through the user's store, perhaps for the rest of a long job.
const LOOKUP_PERIOD: Duration = Duration::from_secs(1);
/// For one such period after urgent news, as a rank that has failed does not wait long.
const HURRIED_PERIOD: Duration = Duration::from_millis(100);
const STRAGGLER_LIMIT: usize = 32;

struct Handover {
    me: Card,
    run: Option<Secret>,
    stragglers: Vec<Card>,
    past: Past,
}

/// By guard number: what this rank knew as it left each guard, and of later ones that had failed.
type Past = BTreeMap<u32, Vec<Fact>>;

/// What a process keeps between one lifeline and the next. It is plain data.
#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<Option<Handover>>>);

pub struct Bridges {
    run: Option<Secret>,
    past: Past,
    /// The guard numbers in `past` that have not been posted yet.
    untold: Vec<u32>,
    memory: Memory,
    /// Each with whether it was looked up.
    to_call: Vec<(Card, bool)>,
    stragglers: Vec<Card>,
    next_lookup: Option<Instant>,
    hurried_until: Option<Instant>,
    lookups: u32,
}

fn is_within_reach(earlier: &Card, later: &Card) -> bool {
    earlier.world_size == later.world_size
        && (1..=GENERATION_REACH).contains(&later.generation.wrapping_sub(earlier.generation))
}

impl Bridges {
    /// `new_run` is the id to take if this is rank 0 and there is none to keep.
    pub fn new(me: &Card, memory: Memory, new_run: Secret, replicas: &mut Replicas) -> Self {
        let last = lock(&memory.0)
            .take()
            .filter(|last| last.me.rank == me.rank && is_within_reach(&last.me, me));
        let (run, stragglers, mut past) = last
            .map(|last| (last.run, last.stragglers, last.past))
            .unwrap_or_default();
        for (generation, facts) in past.split_off(&me.generation) {
            replicas
                .of_mut(generation)
                .into_iter()
                .for_each(|replica| facts.iter().for_each(|fact| replica.post(fact.clone())));
        }
        past.retain(|&generation, _| {
            run.is_some() && me.generation - generation <= GENERATION_REACH
        });
        let stragglers = stragglers
            .into_iter()
            .filter(|card| run.is_some() && is_within_reach(card, me));
        Self {
            run: run.or((me.rank == 0).then_some(new_run)),
            untold: past.keys().copied().collect(),
            past,
            memory,
            to_call: stragglers.map(|card| (card, false)).collect(),
            stragglers: Vec::new(),
            next_lookup: None,
            hurried_until: None,
            lookups: 0,
        }
    }

    pub fn run(&self) -> Option<Secret> {
        self.run
    }

    pub fn join_run(&mut self, run: Option<Secret>) {
        (self.run, self.past, self.untold) = (run, Past::new(), Vec::new());
    }

    /// Keeps what this rank knows as it says goodbye.
    pub fn remember(&mut self, me: &Card, replicas: &Replicas) {
        let gone = Fact::Gone(RankSet::of(me.rank));
        self.past.entry(me.generation).or_insert_with(|| {
            replicas
                .own()
                .facts(ALL_TOPICS)
                .into_iter()
                .chain([gone])
                .collect()
        });
        // The ranks that failed there may have ended by the time that this one arrives.
        let failed = replicas.others().filter(|(generation, replica)| {
            *generation > me.generation && replica.cause().is_some()
        });
        self.past
            .extend(failed.map(|(generation, replica)| (generation, replica.facts(ALL_TOPICS))));
    }

    /// Posts that again once an earlier guard turns out to go on. When neighbours leave together,
    /// their goodbyes reach only each other.
    pub fn retell(&mut self, replicas: &mut Replicas) {
        for (generation, replica) in replicas.all_mut() {
            if self.untold.contains(&generation) {
                self.untold.retain(|&other| other != generation);
                self.past[&generation]
                    .iter()
                    .for_each(|fact| replica.post(fact.clone()));
            }
        }
    }

    pub fn is_my_run(&self, run: Option<Secret>) -> bool {
        run.is_some() && run == self.run
    }

    /// Notes a rank that stays as this one leaves.
    pub fn leave_behind(&mut self, me: &Card, card: &Card) {
        if card.generation <= me.generation && self.stragglers.len() < STRAGGLER_LIMIT {
            self.stragglers.push(card.clone());
        }
    }

    pub fn hand_over(&mut self, me: &Card) {
        let (me, stragglers) = (me.clone(), std::mem::take(&mut self.stragglers));
        *lock(&self.memory.0) = Some(Handover {
            me,
            run: self.run,
            stragglers,
            past: std::mem::take(&mut self.past),
        });
    }

    /// Takes a card from the rendezvous.
    pub fn learn(&mut self, me: &Card, card: Card) {
        if self.next_lookup.is_some() && card.rank != me.rank && is_within_reach(me, &card) {
            self.to_call.push((card, true));
        }
    }

    /// Looks at once, as there is news that cannot wait.
    pub fn hurry(&mut self, now: Instant) {
        self.next_lookup = Some(now);
        self.hurried_until = Some(now + LOOKUP_PERIOD);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.next_lookup
    }

    pub fn advance(&mut self, turn: &mut Turn) {
        for (card, is_looked_up) in std::mem::take(&mut self.to_call) {
            if !turn
                .in_role(Role::Bridge)
                .any(|bridge| bridge.card.is(&card))
            {
                turn.call(&card, Purpose::Bridge, is_looked_up);
            }
        }
        // One bridge serves a whole tree, so only its root looks.
        let is_looking = self.run.is_some()
            && !turn.is_leaving
            && turn.replica.gone().len() > turn.replica.lost().len()
            && turn.answering(Role::Parent).next().is_none()
            && !turn
                .answering(Role::Bridge)
                .any(|bridge| bridge.card.generation > turn.me.generation);
        let is_hurried = self.hurried_until.is_some_and(|until| turn.now < until);
        let period = if is_hurried {
            HURRIED_PERIOD
        } else {
            LOOKUP_PERIOD
        };
        let mut due = self.next_lookup.unwrap_or(turn.now + period);
        if is_looking && turn.now >= due {
            turn.wanted.extend(self.next_to_look_up(turn.replica));
            due = turn.now + period;
        }
        self.next_lookup = is_looking.then_some(due);
    }

    /// Each rank that said goodbye in turn, and the lowest of them every other time.
    fn next_to_look_up(&mut self, replica: &Replica) -> Option<u32> {
        let left = replica.gone().without(replica.lost());
        self.lookups = self.lookups.wrapping_add(1);
        let index = if self.lookups.is_multiple_of(2) {
            self.lookups / 2
        } else {
            0
        };
        left.iter().nth(index.checked_rem(left.len())? as usize)
    }
}
