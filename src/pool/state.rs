//! What a map's threads share, and what each of them should do next. It runs no user code.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::window::Window;
use crate::prefetch::Source;
use crate::queue::Release;
use crate::registry::{Listing, Thread};
use crate::{Error, Result};

// The bits of a summary, which is what waiters watch.

/// A consumer would not have to wait.
pub(super) const RESULT: usize = 1;
/// A worker that lingers would find something to do.
pub(super) const WORK: usize = 1 << 1;
/// The source's own thread would not have to wait.
pub(super) const ROOM: usize = 1 << 2;
/// The source or the function is running.
pub(super) const BUSY: usize = 1 << 3;
/// No new work will come.
pub(super) const OVER: usize = 1 << 4;
pub(super) const CANCELLED: usize = 1 << 5;
/// The source is closed, and the user's function is dropped.
pub(super) const FINISHED: usize = 1 << 6;
/// There is work, and no result is on its way.
pub(super) const STALLED: usize = 1 << 7;
/// Some worker is not with the map, or the window is nearly full.
pub(super) const SLACK: usize = 1 << 8;
/// Above the bits is a count that grows with each step of each item.
pub(super) const PROGRESS_SHIFT: u32 = 9;

/// The user's code. The last participant drops it, when no work is left.
pub(super) struct Callbacks<I, O> {
    pub(super) apply: Box<dyn Fn(I) -> Result<O> + Send + Sync>,
    pub(super) release_input: Release<I>,
    pub(super) release_output: Release<O>,
    pub(super) _listed_while_it_lives: Arc<Listing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Worker,
    /// A worker that consumes its own pool's map. It does one item, and only if nobody else will.
    Helper,
    /// It only cleans up, once the map has stopped.
    Cleaner,
    Reader,
}

/// A thread that is running the map's user code, or is about to.
pub(super) struct Participant {
    pub(super) thread_id: usize,
    pub(super) role: Role,
    pub(super) thread: Option<Thread>,
}

pub(super) enum Step<I> {
    Read(Box<Source<I>>),
    Apply(u64, I),
    Close(Box<Source<I>>),
    Discard(VecDeque<I>),
}

/// What changes with each item comes first, so that the lock brings few cache lines with it.
#[repr(C)]
pub(super) struct MapState<I, O> {
    /// The source, between the turns that workers take at it.
    pub(super) idle_source: Option<Box<Source<I>>>,
    pub(super) is_reading: bool,
    /// Whether the pool has been asked for a worker that has not come yet.
    pub(super) has_called: bool,
    /// Workers that have nothing to do and will look again by themselves.
    pub(super) lingering: usize,
    pub(super) window: Window<I, O>,
    pub(super) is_source_closed: bool,
    pub(super) callbacks: Option<Arc<Callbacks<I, O>>>,
    pub(super) participants: Vec<Participant>,
    active_workers: usize,
    /// What consumers get since the cancellation, and its time.
    pub(super) cancelled: Option<(Error, Instant)>,
    pub(super) has_consumer: bool,
    pub(super) is_finished: bool,
    seen_ended: Option<Instant>,
    full_since: Option<Instant>,
    full_before: Duration,
}

impl<I, O> MapState<I, O> {
    pub(super) fn new(window: Window<I, O>) -> Self {
        Self {
            window,
            idle_source: None,
            is_reading: false,
            is_source_closed: false,
            callbacks: None,
            participants: Vec::new(),
            active_workers: 0,
            has_called: false,
            lingering: 0,
            cancelled: None,
            has_consumer: true,
            is_finished: false,
            seen_ended: None,
            full_since: None,
            full_before: Duration::ZERO,
        }
    }

    pub(super) fn add_participant(&mut self, participant: Participant) {
        if participant.role == Role::Worker {
            self.has_called = false;
            self.active_workers += 1;
            // It counts as lingering, so that no other is called before it has looked.
            self.lingering += 1;
        }
        self.participants.push(participant);
    }

    pub(super) fn remove_participant(&mut self, thread_id: usize) {
        if let Some(place) = self
            .participants
            .iter()
            .rposition(|it| it.thread_id == thread_id)
        {
            let role = self.participants.remove(place).role;
            self.active_workers -= usize::from(role == Role::Worker);
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.cancelled.is_some() || self.window.is_halted
    }

    /// If only cleaning up is left: the time of the cancellation, or when that was first asked.
    pub(super) fn ended_at(&mut self) -> Option<Instant> {
        let cancelled = self.cancelled.as_ref().map(|(_, at)| *at);
        let has_ended = self.is_stopped() || self.window.is_complete();
        let since = || cancelled.unwrap_or_else(Instant::now);
        has_ended.then(|| *self.seen_ended.get_or_insert_with(since))
    }

    pub(super) fn has_work(&self) -> bool {
        let has_turn = self.idle_source.is_some() && (self.is_stopped() || self.window.has_room());
        has_turn || self.window.has_input()
    }

    /// Whether nothing is left to start or to clean up.
    pub(super) fn is_spent(&self) -> bool {
        self.is_source_closed && !self.window.has_input()
    }

    /// Takes the next thing for a thread in this role to do.
    pub(super) fn claim(&mut self, role: Role) -> Option<Step<I>> {
        if self.is_stopped() {
            let inputs = self.window.has_input().then(|| self.window.take_inputs());
            return inputs
                .map(Step::Discard)
                .or_else(|| self.idle_source.take().map(Step::Close));
        }
        match role {
            Role::Worker => {}
            // A helper that blocked with a result on its way would hold that result back.
            Role::Helper if !self.window.is_applying() && !self.window.can_take() => {}
            _ => return None,
        }
        if self.window.has_input() {
            return self.claim_input();
        }
        let source = self.idle_source.take_if(|_| self.window.has_room())?;
        self.is_reading = true;
        Some(Step::Read(source))
    }

    /// Takes the next input to apply, or what is to be cleaned up in its place.
    pub(super) fn claim_input(&mut self) -> Option<Step<I>> {
        if self.is_stopped() {
            return self.claim(Role::Cleaner);
        }
        let (number, input) = self.window.start()?;
        Some(Step::Apply(number, input))
    }

    /// Whoever read an input applies it, whatever else is waiting.
    pub(super) fn claim_own(&mut self, input: I) -> Option<Step<I>> {
        if self.is_stopped() || self.window.has_input() {
            self.window.add(input);
            return self.claim_input();
        }
        Some(Step::Apply(self.window.add_started(), input))
    }

    /// Whether to ask the pool for one more of its `workers`. If so, that is recorded.
    pub(super) fn calls_worker(&mut self, workers: usize) -> bool {
        let calls = !self.has_called
            && self.lingering == 0
            && self.has_work()
            && self.active_workers < workers;
        self.has_called |= calls;
        calls
    }

    pub(super) fn summary(&self, workers: usize) -> usize {
        let window = &self.window;
        let bit = |bit: usize, is_set: bool| bit * usize::from(is_set);
        bit(RESULT, self.cancelled.is_some() || window.can_take())
            | bit(WORK, self.lingering > 0 && self.has_work())
            | bit(ROOM, self.is_stopped() || window.has_room())
            | bit(BUSY, self.is_reading || window.is_applying())
            | bit(
                OVER,
                self.is_stopped() || self.is_spent() || window.is_complete(),
            )
            | bit(CANCELLED, self.cancelled.is_some())
            | bit(FINISHED, self.is_finished)
            | bit(STALLED, self.has_work() && !window.is_applying())
            | bit(
                SLACK,
                self.active_workers < workers || self.is_stopped() || window.is_nearly_full(),
            )
    }

    pub(super) fn progress(&self) -> usize {
        (self.window.read + self.window.applied + self.window.consumed) as usize
    }

    /// No thread waits on a full map, so the time that it is full stands for the producer's wait.
    pub(super) fn count_time_full(&mut self, summary: usize) {
        match (summary & ROOM == 0, self.full_since) {
            (true, None) => self.full_since = Some(Instant::now()),
            (false, Some(_)) => (self.full_before, self.full_since) = (self.time_full(), None),
            _ => {}
        }
    }

    pub(super) fn time_full(&self) -> Duration {
        self.full_before
            + self
                .full_since
                .map_or(Duration::ZERO, |since| since.elapsed())
    }
}
