//! Who has which slot, and how a feed ends. The lock here is never held round a driver call, so
//! closing and cancelling never block. The memory is freed only when no [`Lease`] is left.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::buffer::{Buffer, Transfer};
use super::memory::{Memory, pause_after};
use crate::os::fork::Origin;
use crate::os::output;
use crate::registry::{Listed, State, Stats, Thread, Uncollected, threads};
use crate::sync::{Event, Mutex, lock};
use crate::{Deadline, Error, Result, Status};

const TIMEOUT: Error = Error::fixed(Status::Timeout, "the feed was not ready in time");

/// A consumer that has waited this long, while it holds every slot, is told so.
const STARVED_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Ring {
    pub(super) origin: Origin,
    pub(super) memory: Memory,
    pub(super) cleaner: OnceLock<Thread>,
    pub(super) uncollected: Uncollected,
    name: String,
    state: Mutex<RingState>,
    /// Keeps one batch's wait, copy and event together on the stream.
    sending: Mutex<()>,
    // Each is notified with `state` unlocked.
    buffer_returned: Event,
    batch_queued: Event,
    ended: Event,
    finished: Event,
}

#[derive(Default)]
struct RingState {
    /// The one that came back first is in front, as the GPU will be done with it first.
    buffers: VecDeque<Buffer>,
    queue: VecDeque<Transfer>,
    /// What waits give from now on. The consumer gets the queue first.
    end: Option<Error>,
    leases: usize,
    held: usize,
    produced: u64,
    consumed: u64,
    starved_since: Option<Instant>,
    has_warned: bool,
    is_freed: bool,
}

impl RingState {
    /// Once true it stays so: only an open feed or a queued batch gives a first lease.
    fn is_finished(&self) -> bool {
        self.end.is_some() && self.queue.is_empty() && self.leases == 0
    }

    fn check_open(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }
}

/// The right to use the ring's memory and context.
pub(super) struct Lease(Arc<Ring>);

impl Ring {
    pub(super) fn new(name: String, memory: Memory, buffers: VecDeque<Buffer>) -> Self {
        Self {
            origin: Origin::current(),
            memory,
            cleaner: OnceLock::new(),
            uncollected: Uncollected::default(),
            name,
            state: Mutex::new(RingState {
                buffers,
                ..RingState::default()
            }),
            sending: Mutex::new(()),
            buffer_returned: Event::default(),
            batch_queued: Event::default(),
            ended: Event::default(),
            finished: Event::default(),
        }
    }

    /// Waits for a buffer whose pinned slot no copy reads any more.
    pub(super) fn acquire(self: &Arc<Self>, deadline: Deadline) -> Result<(Lease, Buffer)> {
        let (lease, buffer) = loop {
            let mut state = lock(&self.state);
            state.check_open()?;
            if let Some(buffer) = state.buffers.pop_front() {
                break (self.lease(&mut state), buffer);
            }
            drop(state);
            if !self.buffer_returned.sleep(deadline, || {
                self.is(|state| state.end.is_some() || !state.buffers.is_empty())
            }) {
                return Err(TIMEOUT);
            }
        };
        let started = Instant::now();
        while !self.or_break(buffer.is_writable(&self.memory))? {
            if deadline.has_passed() {
                self.put_back(buffer);
                return Err(TIMEOUT);
            }
            let next_look = deadline.min(Deadline::after(pause_after(started.elapsed())));
            self.ended
                .sleep(next_look, || self.is(|state| state.end.is_some()));
            lock(&self.state).check_open()?;
        }
        Ok((lease, buffer))
    }

    pub(super) fn next(self: &Arc<Self>, deadline: Deadline) -> Result<(Lease, Transfer)> {
        loop {
            let mut state = lock(&self.state);
            if let Some(transfer) = state.queue.pop_front() {
                state.held += 1;
                state.consumed += 1;
                return Ok((self.lease(&mut state), transfer));
            }
            state.check_open()?;
            drop(state);
            let next_look = deadline.min(Deadline::after(STARVED_AFTER));
            self.warn_if_starved();
            let is_ready = || self.is(|state| state.end.is_some() || !state.queue.is_empty());
            if !self.batch_queued.sleep(next_look, is_ready) && deadline.has_passed() {
                self.warn_if_starved();
                return Err(TIMEOUT);
            }
        }
    }

    /// Only a warning, as another thread may be about to let go of a batch.
    fn warn_if_starved(&self) {
        let (mut state, slots) = (lock(&self.state), self.memory.layout.slots);
        if state.held == slots
            && state
                .starved_since
                .get_or_insert_with(Instant::now)
                .elapsed()
                >= STARVED_AFTER
            && !std::mem::replace(&mut state.has_warned, true)
        {
            drop(state);
            output::warn(&format!(
                "feed {:?} can give no batch while all of its {slots} are held; copy the ones that you keep, or give it more slots",
                self.name
            ));
        }
    }

    fn is(&self, condition: impl FnOnce(&RingState) -> bool) -> bool {
        condition(&lock(&self.state))
    }

    fn lease(self: &Arc<Self>, state: &mut RingState) -> Lease {
        state.leases += 1;
        Lease(self.clone())
    }

    pub(super) fn held(&self) -> usize {
        lock(&self.state).held
    }

    pub(super) fn count_held(&self) {
        let mut state = lock(&self.state);
        state.held += 1;
        state.consumed += 1;
    }

    pub(super) fn enqueue(&self, transfer: Transfer) -> Result<()> {
        let mut state = lock(&self.state);
        state.check_open()?;
        state.queue.push_back(transfer);
        drop(state);
        self.batch_queued.notify_all();
        Ok(())
    }

    /// Takes back a buffer that was not sent.
    pub(super) fn put_back(&self, buffer: Buffer) {
        lock(&self.state).buffers.push_front(buffer);
        self.buffer_returned.notify_all();
    }

    /// Takes back the buffer of a batch.
    pub(super) fn recycle(&self, buffer: Buffer, was_held: bool) {
        let mut state = lock(&self.state);
        state.buffers.push_back(buffer);
        state.held -= usize::from(was_held);
        state.starved_since = None;
        drop(state);
        self.buffer_returned.notify_all();
    }

    /// Ends the feed after what is queued. Gives the earlier end, if there was one.
    pub(super) fn end(&self, reason: &Error) -> Option<Error> {
        let mut state = lock(&self.state);
        let earlier = state.end.clone();
        state.end.get_or_insert_with(|| reason.clone());
        drop(state);
        self.wake_all();
        earlier
    }

    /// Ends the feed now. This replaces only a clean end, so the first failure is kept.
    pub(super) fn stop(&self, reason: &Error) {
        let mut state = lock(&self.state);
        let was_whole = state.queue.is_empty() && reason.status() == Status::Cancelled;
        match &state.end {
            Some(end) if end.status() != Status::Closed || was_whole => {}
            _ => state.end = Some(reason.clone()),
        }
        state.queue.clear();
        drop(state);
        self.wake_all();
    }

    /// After an error from the driver no slot can be trusted, so it stops the feed.
    pub(super) fn or_break<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            let error = match error.status() {
                Status::Cancelled => error,
                _ => Error::failed(format!("feed {:?}: {error}", self.name)),
            };
            self.stop(&error);
            error
        })
    }

    /// As [`Ring::or_break`], for a caller that cannot return the error.
    pub(super) fn note_if_broken(&self, result: Result<()>) {
        let was_sound = self.is(|state| {
            state
                .end
                .as_ref()
                .is_none_or(|end| end.status() != Status::Failed)
        });
        if let Err(error) = &result
            && was_sound
            && error.status() != Status::Cancelled
        {
            self.note_failure(error);
        }
        let _ = self.or_break(result);
    }

    pub(super) fn note_failure(&self, failure: &Error) {
        self.uncollected.note_failure("feed", &self.name, failure);
    }

    /// Lets go of the user's exception object, which must not wait for the ring's last holder.
    pub(super) fn forget_detail(&self) {
        let mut state = lock(&self.state);
        let plain = state
            .end
            .as_ref()
            .map(|end| Error::new(end.status(), end.message()));
        let with_detail = std::mem::replace(&mut state.end, plain);
        drop(state);
        drop(with_detail);
    }

    fn wake_all(&self) {
        for event in [
            &self.buffer_returned,
            &self.batch_queued,
            &self.ended,
            &self.finished,
        ] {
            event.notify_all();
        }
    }

    /// The work of the feed's own thread, as the driver's frees wait for every running kernel.
    pub(super) fn free_when_finished(&self) {
        self.finished
            .sleep(Deadline::Never, || self.is(RingState::is_finished));
        // SAFETY: only a lease gives the use of the memory, and there will never be another.
        let freed = unsafe { self.memory.free() };
        let mut state = lock(&self.state);
        state.is_freed = true;
        let has_failed = state
            .end
            .as_ref()
            .is_some_and(|end| end.status() == Status::Failed);
        drop(state);
        // A broken context refuses every call, and that has been reported.
        if let (Err(error), false) = (freed, has_failed) {
            output::warn(&format!("feed {:?}: {error}", self.name));
        }
    }
}

impl Listed for Ring {
    fn describe(&self, stats: &mut Stats) {
        stats.producer_wait = self.buffer_returned.waited() + self.ended.waited();
        stats.consumer_wait = self.batch_queued.waited();
        let state = lock(&self.state);
        stats.state = match state.end.as_ref().map(Error::status) {
            _ if self.cleaner.get().is_some_and(Thread::is_stuck) => State::Stuck,
            None => State::Running,
            Some(Status::Closed) => State::Closed,
            Some(Status::Cancelled) => State::Cancelled,
            Some(_) => State::Failed,
        };
        stats.capacity = self.memory.layout.slots as u64;
        stats.queued = state.queue.len() as u64;
        (stats.produced, stats.consumed) = (state.produced, state.consumed);
        (stats.pinned_bytes, stats.device_bytes) = if state.is_freed {
            (0, 0)
        } else {
            self.memory.bytes()
        };
        stats.threads = (!state.is_freed).into();
    }

    fn cancel(&self, reason: &Error) {
        self.stop(reason);
    }

    fn is_read_ahead(&self) -> bool {
        true
    }

    /// A batch that the user keeps is no stuck thread, so only the freeing itself is waited for.
    fn wait_if_stopping(&self, deadline: Deadline) -> Vec<Thread> {
        threads::not_joined(
            self.cleaner
                .get()
                .filter(|_| self.is(RingState::is_finished)),
            deadline,
        )
    }
}

impl Lease {
    /// It works on a closed feed, so that a slot which was filled is not lost.
    pub(super) fn start_copy(&self, buffer: &mut Buffer, bytes: usize) -> Result<()> {
        let end = lock(&self.state).end.clone();
        if let Some(end) = end.filter(|end| end.status() != Status::Closed) {
            return Err(end);
        }
        let sending = lock(&self.sending);
        let started = buffer.start_copy(&self.memory, bytes);
        drop(sending);
        self.or_break(started)?;
        lock(&self.state).produced += 1;
        Ok(())
    }
}

impl Deref for Lease {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        &self.0
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.0.lease(&mut lock(&self.state))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let mut state = lock(&self.state);
        state.leases -= 1;
        let is_finished = state.is_finished();
        drop(state);
        if is_finished {
            self.finished.notify_all();
        }
    }
}
