//! Keeps a rank attached to a lower one: knows whom to try, whose card to ask for, and when.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::neighbour::Role;
use super::tree;
use super::turn::Turn;
use crate::lifeline::wire::Purpose;

/// At start-up a rank waits this long for its own parent, so that the tree keeps its shape.
const PARENT_ONLY: Duration = Duration::from_secs(1);
/// How long a call has to itself before the next rank is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
const CANDIDATE_LIMIT: usize = 256;
const LOOKUPS_IN_A_ROUND: usize = 8;

pub struct Uplink {
    opened: Instant,
    last_parent: Option<u32>,
    search: Option<Search>,
    has_given_up: bool,
    has_called_witness: bool,
    /// When to look for another process that has published this same rank.
    next_twin_check: Option<Instant>,
}

struct Search {
    since: Instant,
    untried: VecDeque<u32>,
    next_round: Option<Instant>,
    next_call: Option<Instant>,
}

/// The pause between tries grows with the wait: quick at first, and nearly free after a minute.
fn retry_pause(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_millis(2), Duration::from_secs(1))
}

impl Uplink {
    pub fn new(now: Instant) -> Self {
        Self {
            opened: now,
            last_parent: None,
            search: None,
            has_given_up: false,
            has_called_witness: false,
            next_twin_check: Some(now),
        }
    }

    /// Tries again at once, as there is a new card.
    pub fn hurry(&mut self) {
        if let Some(search) = &mut self.search {
            search.next_round = Some(search.since);
        }
    }

    pub fn give_up(&mut self) {
        self.has_given_up = true;
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let search = self
            .search
            .iter()
            .flat_map(|search| [search.next_round, search.next_call]);
        search.chain([self.next_twin_check]).flatten().min()
    }

    pub fn advance(&mut self, turn: &mut Turn) {
        let (now, me) = (turn.now, turn.me);
        let parent = turn
            .in_role(Role::Parent)
            .next()
            .map(|parent| parent.card.rank);
        if parent.is_some() || self.has_given_up {
            (self.last_parent, self.search) = (parent, None);
        } else {
            self.search_on(turn);
        }
        if !self.has_called_witness
            && !turn.is_leaving
            && let Some(rank) = tree::witness(me.rank, me.world_size, turn.fan_out)
            && let Some(card) = turn.book.sure(rank).filter(|_| parent != Some(rank))
        {
            self.has_called_witness = true;
            turn.call(card, Purpose::Witness, false);
        }
        if self.next_twin_check.is_some_and(|at| now >= at) {
            // Later on, another card of this rank may be the next run's.
            let is_joining =
                !turn.replica.joined().covers(me.world_size) && !turn.replica.is_ending();
            turn.wanted.extend(is_joining.then_some(me.rank));
            self.next_twin_check = is_joining.then(|| now + retry_pause(now - self.opened) * 8);
        }
    }

    fn search_on(&mut self, turn: &mut Turn) {
        let (now, rank, book, gone) = (turn.now, turn.me.rank, turn.book, turn.replica.gone());
        let search = self.search.get_or_insert(Search {
            since: now,
            untried: VecDeque::new(),
            next_round: Some(now),
            next_call: None,
        });
        if search.next_round.is_some_and(|at| now >= at) {
            let waited = now - search.since;
            let known = book.below(rank, gone).take(CANDIDATE_LIMIT);
            let mut ranks = tree::candidates(rank, turn.fan_out, self.last_parent, known, gone);
            if self.last_parent.is_none() && waited < PARENT_ONLY {
                ranks.truncate(1);
            }
            search.next_round = (!ranks.is_empty()).then(|| now + retry_pause(waited));
            let unsure = ranks.iter().filter(|&&rank| book.sure(rank).is_none());
            turn.wanted.extend(unsure.take(LOOKUPS_IN_A_ROUND));
            ranks.retain(|rank| !search.untried.contains(rank));
            search.untried.extend(ranks);
        }
        search.next_call = loop {
            let free_at = turn.calls_upward().last().map(|since| since + HEAD_START);
            if free_at.is_some_and(|at| now < at) {
                break free_at.filter(|_| !search.untried.is_empty());
            }
            let Some(rank) = search.untried.pop_front() else {
                break None;
            };
            if let Some(entry) = book.get(rank).filter(|_| !gone.contains(rank)) {
                turn.call(&entry.card, Purpose::Attach, entry.is_looked_up);
            }
        };
    }
}
