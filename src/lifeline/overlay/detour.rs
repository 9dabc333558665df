//! Routes round ranks that do not answer, for as long as there is news that cannot wait.
//!
//! Such news raises an alert, during which a rank pings its neighbours. One with no parent that
//! answers calls lower ranks. One with a silent child adopts the ranks below that child, the lowest
//! first, since each brings its own subtree along. One that no lower rank answers does so for the
//! whole job. The silent ranks stay connected, and the detours end once they answer again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::neighbour::{Neighbour, Role, SILENT_AFTER};
use super::tree;
use super::turn::Turn;
use crate::lifeline::wire::{Card, Purpose, RankSet};

/// How long an alert outlasts the news.
const ALERT: Duration = Duration::from_secs(2);
/// A rank may stop at any point of an alert, so one ping is not enough.
const PING_PERIOD: Duration = Duration::from_millis(400);
const WAVE_LIMIT: usize = 32;
/// With more neighbours than this, a rank only wakes those that it adopts, and lets them go again.
const CROWDED: usize = 96;

#[derive(Default)]
pub struct Detours(Option<Alert>);

struct Alert {
    until: Instant,
    next_ping: Instant,
    next_tick: Option<Instant>,
    /// When the alert began, or a parent last seemed to answer.
    attached_at: Instant,
    sweep: Sweep,
}

/// One pass over the ranks that are cut off, in waves that grow.
#[derive(Default)]
struct Sweep {
    tried: RankSet,
    wave: Vec<u32>,
    wave_began: Option<Instant>,
    waves: u32,
    /// How many waves in a row have brought no rank.
    unanswered_waves: u32,
    /// The ranks whose cards are being looked up.
    awaited: RankSet,
    /// Each with whether it was looked up.
    to_call: VecDeque<(Card, bool)>,
}

impl Detours {
    /// Raises the alert or extends it, and says whether it is new.
    pub fn alert(&mut self, now: Instant) -> bool {
        let is_new = self.0.is_none();
        let alert = self.0.get_or_insert_with(|| Alert {
            until: now,
            next_ping: now,
            next_tick: None,
            attached_at: now,
            sweep: Sweep::default(),
        });
        alert.until = now + ALERT;
        is_new
    }

    /// Takes a card from the rendezvous.
    pub fn learn(&mut self, card: &Card) {
        if let Some(Alert { sweep, .. }) = &mut self.0
            && sweep.awaited.contains(card.rank)
        {
            sweep.awaited = sweep.awaited.without(&RankSet::of(card.rank));
            sweep.to_call.push_back((card.clone(), true));
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let alert = self.0.as_ref()?;
        Some(alert.next_ping.min(alert.next_tick.unwrap_or(alert.until)))
    }

    pub fn advance(&mut self, turn: &mut Turn) {
        let now = turn.now;
        self.0.take_if(|alert| now >= alert.until);
        let Some(alert) = &mut self.0 else {
            return release_spare_parents(turn);
        };
        if now >= alert.next_ping {
            turn.neighbours
                .iter_mut()
                .for_each(|neighbour| neighbour.ping(now));
            alert.next_ping = now + PING_PERIOD;
        }
        let is_attached = turn.answering(Role::Parent).next().is_some();
        if is_attached {
            alert.attached_at = now;
        }
        let duty = duty(turn, now - alert.attached_at, is_attached);
        alert.next_tick = if is_attached && duty.is_empty() || turn.is_leaving {
            let silences = turn.neighbours.iter().filter_map(Neighbour::silent_at);
            silences.filter(|&at| at > now).min()
        } else {
            alert.sweep.thin_out(turn);
            alert.sweep.advance(turn, duty);
            Some(now + alert.sweep.patience() / 6)
        };
    }
}

/// The ranks that this one must see reached, and that no answering neighbour stands for.
fn duty(turn: &Turn, alone_for: Duration, is_attached: bool) -> RankSet {
    let (now, rank) = (turn.now, turn.me.rank);
    let is_cut_off = turn.in_role(Role::Parent).next().is_some()
        || turn.calls_upward().any(|since| now >= since + SILENT_AFTER);
    // With no sign of silence the tree most likely mends by itself, so low ranks step in first.
    let is_overdue = alone_for >= SILENT_AFTER * (2 + (rank + 1).ilog2());
    let duty: RankSet = if !is_attached && (is_cut_off || is_overdue) {
        [&RankSet::all(rank), turn.replica.joined()]
            .into_iter()
            .collect()
    } else {
        let silent = turn
            .in_role(Role::Child)
            .filter(|child| child.is_silent(now));
        silent.flat_map(|child| &child.subtree).collect()
    };
    if duty.is_empty() {
        return duty;
    }
    let linked = turn.in_role(Role::Parent).chain(turn.in_role(Role::Child));
    let linked: RankSet = linked
        .map(|neighbour| neighbour.card.rank)
        .chain([rank])
        .collect();
    let covered = turn.answering(Role::Child).flat_map(|child| &child.subtree);
    duty.without(&covered.chain([&linked, turn.replica.gone()]).collect())
}

impl Sweep {
    fn advance(&mut self, turn: &mut Turn, duty: RankSet) {
        let (now, me) = (turn.now, turn.me.rank);
        if self.is_wave_over(turn) {
            let left = duty.without(&self.tried);
            if !left.is_empty() {
                self.start_wave(turn, &left);
            } else if self.wave_began.is_some_and(|at| now >= at + PING_PERIOD) {
                *self = Self {
                    awaited: self.awaited.among(&duty),
                    unanswered_waves: self.unanswered_waves,
                    ..Self::default()
                };
            }
        }
        while turn.dialer.has_room(now)
            && let Some((card, is_looked_up)) = self.to_call.pop_front()
        {
            if duty.contains(card.rank) {
                let purpose = if card.rank < me {
                    Purpose::Attach
                } else {
                    Purpose::Adopt
                };
                turn.call(&card, purpose, is_looked_up);
            }
        }
    }

    /// How long a wave waits. It grows, as silence all round means a crowded host or network.
    fn patience(&self) -> Duration {
        SILENT_AFTER * (1 << self.unanswered_waves.saturating_sub(3).min(4))
    }

    /// Whether each rank of the wave has said whom it brings along, has declined, or is silent.
    fn is_wave_over(&self, turn: &Turn) -> bool {
        let Some(age) = self.wave_began.map(|at| turn.now - at) else {
            return true;
        };
        let is_open = |&rank: &u32| {
            self.awaited.contains(rank)
                || turn.dialer.calls().any(|(card, ..)| card.rank == rank)
                || turn
                    .in_role(Role::Child)
                    .any(|child| child.card.rank == rank && child.subtree.is_none())
        };
        self.to_call.is_empty()
            && (age >= self.patience()
                || (age >= SILENT_AFTER / 6 && !self.wave.iter().any(is_open)))
    }

    fn start_wave(&mut self, turn: &mut Turn, left: &RankSet) {
        let me = turn.me.rank;
        let was_answered = turn
            .answering(Role::Child)
            .any(|child| self.wave.contains(&child.card.rank));
        self.unanswered_waves = if was_answered {
            0
        } else {
            self.unanswered_waves + 1
        };
        let lower = left.among(&RankSet::all(me));
        if lower.is_empty() && self.wave.first().is_some_and(|&rank| rank < me) {
            self.waves = 0;
        }
        let first_size = if lower.is_empty() {
            turn.fan_out as usize
        } else {
            1
        };
        let size = (first_size << (2 * self.waves.min(3))).min(WAVE_LIMIT);
        let ancestor = tree::ancestors(me, turn.fan_out).find(|&rank| lower.contains(rank));
        let others = if lower.is_empty() { left } else { &lower };
        let others = others.iter().filter(|&rank| Some(rank) != ancestor);
        self.wave = ancestor.into_iter().chain(others).take(size).collect();
        (self.wave_began, self.waves) = (Some(turn.now), self.waves + 1);
        self.tried.absorb(&self.wave.iter().copied().collect());
        for &rank in &self.wave {
            if let Some(card) = turn.book.sure(rank) {
                self.to_call.push_back((card.clone(), false));
            } else {
                self.awaited.absorb(&RankSet::of(rank));
                turn.wanted.push(rank);
            }
        }
    }

    /// An adopted rank has the news and is on the alert, so it can find a parent by itself.
    fn thin_out(&mut self, turn: &mut Turn) {
        for child in turn.neighbours.iter_mut().skip(CROWDED) {
            if let Some(subtree) = child
                .subtree
                .as_ref()
                .filter(|_| child.purpose == Purpose::Adopt)
            {
                self.tried.absorb(subtree);
                child.release();
            }
        }
    }
}

/// Keeps the oldest parent that answers, and the silent ones before it, which may yet come back.
fn release_spare_parents(turn: &mut Turn) {
    let now = turn.now;
    let parents = turn
        .neighbours
        .iter_mut()
        .filter(|parent| parent.role == Role::Parent && !parent.is_released());
    let spare = parents.skip_while(|parent| parent.is_silent(now)).skip(1);
    spare
        .filter(|parent| !parent.card.is_first_release())
        .for_each(|parent| parent.release());
}
