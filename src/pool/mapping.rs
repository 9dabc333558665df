//! Drives a map on its pool's threads. A map holds a worker only while it has work for one, and a
//! result is published before the same worker goes back to a source that may block.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use super::state::{self, BUSY, Callbacks, MapState, Participant, Role, Step};
use super::workers::{Task, Workers, cores};
use crate::os::thread_id;
use crate::prefetch::{Interrupt, Source};
use crate::queue::CLOSED;
use crate::registry::current::{self, Work, WorkScope};
use crate::registry::{Thread, Uncollected};
use crate::sync::hooks::Blocking;
use crate::sync::{AtomicUsize, Event, Mutex, clean_up, contain, lock};
use crate::{Deadline, Error, Result};

/// About a microsecond's worth.
const LOOKS_AT_THE_SOURCE: u32 = 64;

pub(super) struct Mapping<I, O> {
    pub(super) own: Weak<Self>,
    pub(super) name: String,
    pub(super) uncollected: Uncollected,
    pub(super) pool: Arc<Workers>,
    pub(super) interrupt: Arc<Interrupt>,
    pub(super) reader: OnceLock<Thread>,
    /// Cleans up after a stop if no worker is free to. `None` if the system refused the thread.
    pub(super) cleaner: OnceLock<Option<Thread>>,
    pub(super) state: CachePadded<Mutex<MapState<I, O>>>,
    pub(super) events: Events,
}

#[derive(Default)]
pub(super) struct Events {
    /// The state in brief, written under its lock.
    summary: CachePadded<AtomicUsize>,
    pub(super) result: Event,
    pub(super) room: Event,
    /// For a consumer that has no core to itself, and so lets results gather.
    pub(super) slack: Option<Event>,
    /// For helpers: a result, or work that only they can do.
    pub(super) help: Event,
    pub(super) finished: Event,
    /// Workers only spin here. They sleep in the pool.
    pub(super) work: Event,
}

impl Events {
    pub(super) fn new(pool: &Workers) -> Self {
        // With a worker on every core, the consumer has none to itself. Under a shared lock only
        // one of them runs at a time.
        let is_crowded = !pool.shares_a_lock && pool.count >= cores();
        let event = if is_crowded {
            Event::in_a_crowd
        } else {
            Event::default
        };
        Self {
            result: event(),
            work: event(),
            slack: is_crowded.then(Event::default),
            ..Self::default()
        }
    }
}

impl<I: Send + 'static, O: Send + 'static> Mapping<I, O> {
    #[inline]
    pub(super) fn has(&self, bits: usize) -> bool {
        self.events.summary.load(SeqCst) & bits != 0
    }

    /// The map's progress, while some other thread runs under the lock that they all share.
    pub(super) fn contender(&self, counts_consumer: bool) -> Option<u64> {
        let summary = self.events.summary.load(Relaxed);
        let consumes = || counts_consumer && !self.events.result.has_waiters();
        let is_contender = self.pool.shares_a_lock && (summary & BUSY != 0 || consumes());
        is_contender.then_some(summary as u64)
    }

    /// Changes the state, and wakes or calls whoever can now go on. `change` runs no user code.
    #[inline]
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut MapState<I, O>) -> T) -> T {
        let mut state = lock(&self.state);
        let value = change(&mut state);
        let calls_worker = state.calls_worker(self.pool.count);
        let mut summary = state.summary(self.pool.count);
        state.count_time_full(summary);
        if self.pool.shares_a_lock {
            summary |= state.progress() << state::PROGRESS_SHIFT;
        }
        let before = self.events.summary.load(Relaxed);
        if summary != before {
            self.events.summary.store(summary, SeqCst);
        }
        drop(state);
        self.announce(summary & !before, calls_worker);
        value
    }

    fn announce(&self, new_bits: usize, calls_worker: bool) {
        let events = &self.events;
        for (bits, event) in [
            (state::RESULT, &events.result),
            (state::ROOM, &events.room),
            (state::RESULT | state::STALLED, &events.help),
            (state::FINISHED, &events.finished),
        ] {
            if new_bits & bits != 0 {
                event.notify_all();
            }
        }
        if new_bits & state::SLACK != 0 {
            events.slack.iter().for_each(Event::notify_all);
        }
        if calls_worker && let Some(own) = self.own.upgrade() {
            self.pool.call_worker(own);
        }
    }

    pub(super) fn cancel_with(&self, reason: &Error) {
        self.update(|state| {
            if state.cancelled.is_none() {
                let first = state.window.first_failure().unwrap_or(reason);
                state.cancelled = Some((first.clone(), Instant::now()));
            }
        });
        self.reader.get().inspect(|own| own.note_told_to_stop());
        self.interrupt.fire();
    }

    /// Runs `body` with the user's code, unless that is gone. The last to leave finishes the map.
    fn take_part(
        &self,
        role: Role,
        blocking: &mut Option<Blocking>,
        body: impl FnOnce(&Callbacks<I, O>, &mut Option<Blocking>),
    ) {
        let (thread_id, thread) = (thread_id::current(), current::thread());
        let mut state = lock(&self.state);
        let (Some(callbacks), Some(own)) = (state.callbacks.clone(), self.own.upgrade()) else {
            return;
        };
        state.add_participant(Participant {
            thread_id,
            role,
            thread: thread.clone(),
        });
        drop(state);
        let _scope = WorkScope::begin(own);
        body(&callbacks, blocking);
        drop(callbacks);
        self.leave(thread_id, blocking);
        thread.inspect(|own| own.note_unstuck());
    }

    fn leave(&self, thread_id: usize, blocking: &mut Option<Blocking>) {
        let callbacks = self.update(|state| {
            let is_last = state.is_spent() && state.participants.len() == 1;
            if !is_last {
                state.remove_participant(thread_id);
            }
            state.callbacks.take_if(|_| is_last)
        });
        if let Some(callbacks) = callbacks {
            *blocking = None;
            clean_up(|| drop(callbacks));
            self.pool.remove_map(self);
            self.update(|state| {
                state.remove_participant(thread_id);
                state.is_finished = true;
            });
        }
    }

    /// Does what a helper or a cleaner may do now.
    pub(super) fn assist(&self, role: Role) {
        self.take_part(role, &mut None, |callbacks, _| {
            let mut step = self.update(|state| state.claim(role));
            while let Some(now) = step {
                step = self.perform(now, callbacks, |state| state.claim(Role::Cleaner));
            }
        });
    }

    /// A worker's turn at the map. It ends when the work runs out, or other tasks wait in the pool.
    fn work(&self, callbacks: &Callbacks<I, O>, blocking: &mut Option<Blocking>) {
        let has_other_tasks = |state: &MapState<I, O>| self.pool.queued() > state.has_called.into();
        let mut may_linger = true;
        loop {
            let mut lingers = false;
            let mut step = self.update(|state| {
                let step = state.claim(Role::Worker);
                lingers = step.is_none() && may_linger && !has_other_tasks(state);
                state.lingering -= usize::from(!lingers);
                step
            });
            while let Some(now) = step {
                *blocking = None;
                step = self.perform(now, callbacks, |state| {
                    let gives_way = has_other_tasks(state);
                    let step = state.claim(if gives_way {
                        Role::Cleaner
                    } else {
                        Role::Worker
                    });
                    lingers = step.is_none() && !gives_way;
                    state.lingering += usize::from(lingers);
                    step
                });
            }
            if !lingers {
                return;
            }
            may_linger = self.linger(blocking);
        }
    }

    /// Spins briefly for more work, and returns whether that is worth doing again.
    fn linger(&self, blocking: &mut Option<Blocking>) -> bool {
        if self.has(state::OVER) {
            return false;
        }
        blocking.get_or_insert_with(Blocking::begin);
        let queued = self.pool.queued();
        let ready = || self.has(state::WORK | state::OVER) || self.pool.queued() > queued;
        // With room left, another worker has the source, and will most likely be quick about it.
        let is_next_in_line = self.events.slack.is_some() && self.has(state::ROOM);
        let look = |_| {
            std::hint::spin_loop();
            ready()
        };
        // Results need gather no longer, as this core is free for the consumer.
        let call_consumer = || {
            if self.has(state::RESULT) {
                self.events.slack.iter().for_each(Event::notify_all);
            }
            ready()
        };
        (is_next_in_line && (0..LOOKS_AT_THE_SOURCE).any(look))
            || (self.events.work).spin(call_consumer, || self.contender(true))
    }

    /// Runs one step, and records it under the same lock in which `next` picks the one after.
    #[inline]
    fn perform(
        &self,
        step: Step<I>,
        callbacks: &Callbacks<I, O>,
        next: impl FnOnce(&mut MapState<I, O>) -> Option<Step<I>>,
    ) -> Option<Step<I>> {
        match step {
            Step::Read(mut source) => match source.read() {
                Ok(Some(input)) => {
                    return self.update(|state| {
                        (state.idle_source, state.is_reading) = (Some(source), false);
                        state.claim_own(input)
                    });
                }
                ended => self.close(*source, ended.err()),
            },
            Step::Apply(number, input) => {
                let mut result = Some(contain(|| (callbacks.apply)(input)));
                let failure = result.as_ref().and_then(|result| result.as_ref().err());
                let has_failed = failure.inspect(|it| self.note_failure(it)).is_some();
                let step = self.update(|state| {
                    let wanted = result.take_if(|_| state.has_consumer)?;
                    state.window.finish(number, wanted);
                    next(state)
                });
                if has_failed {
                    self.interrupt.fire();
                }
                let Some(unwanted) = result else { return step };
                unwanted
                    .into_iter()
                    .for_each(|it| callbacks.release_output.release(it));
                // The map was dropped, so only cleaning up is left.
                return self.update(|state| state.claim(Role::Cleaner));
            }
            Step::Close(source) => self.close(*source, None),
            Step::Discard(inputs) => inputs
                .into_iter()
                .for_each(|it| callbacks.release_input.release(it)),
        }
        self.update(next)
    }

    /// What fails once the map has been stopped may have failed of that.
    #[cold]
    fn note_failure(&self, failure: &Error) {
        if !lock(&self.state).is_stopped() {
            self.uncollected.note_failure("map", &self.name, failure);
        }
    }

    /// A failure goes out before the close, which may hang. A clean end goes out after it.
    fn close(&self, source: Source<I>, failure: Option<Error>) {
        let end = |state: &mut MapState<I, O>, how: &Error| {
            state.is_reading = false;
            if state.has_consumer {
                state.window.end(how);
            }
        };
        if let Some(failure) = &failure {
            self.note_failure(failure);
            self.update(|state| end(state, failure));
        }
        drop(failure);
        let how = source.close().err().unwrap_or(CLOSED);
        self.update(|state| {
            end(state, &how);
            state.is_source_closed = true;
        });
    }

    /// The life of the source's own thread.
    pub(super) fn read_ahead(&self, mut source: Source<I>, started: Result<()>) {
        self.take_part(Role::Reader, &mut None, |_, _| {
            let failure = started.and_then(|()| self.read_while_wanted(&mut source));
            self.close(source, failure.err());
        });
        // An input that was read after the stop must not have to wait for a worker.
        self.assist(Role::Cleaner);
    }

    fn read_while_wanted(&self, source: &mut Source<I>) -> Result<()> {
        let mut input = None;
        loop {
            let (is_stopped, has_room) = self.update(|state| {
                input.take().into_iter().for_each(|it| state.window.add(it));
                state.is_reading = !state.is_stopped() && state.window.has_room();
                (state.is_stopped(), state.is_reading)
            });
            if is_stopped {
                return Ok(());
            } else if !has_room {
                let ready = || self.has(state::ROOM);
                self.events
                    .room
                    .wait(Deadline::Never, ready, || self.contender(true));
            } else if let Some(read) = source.read()? {
                input = Some(read);
            } else {
                return Ok(());
            }
        }
    }
}

impl<I: Send + 'static, O: Send + 'static> Work for Mapping<I, O> {
    fn is_cancelled(&self) -> bool {
        self.has(state::CANCELLED)
    }

    fn abandon(&self) {
        self.cancel_with(&current::ABANDONED);
    }
}

impl<I: Send + 'static, O: Send + 'static> Task for Mapping<I, O> {
    fn run(self: Arc<Self>, blocking: &mut Option<Blocking>) {
        self.take_part(Role::Worker, blocking, |callbacks, blocking| {
            self.work(callbacks, blocking)
        });
    }

    fn stop(&self, reason: &Error) {
        self.cancel_with(reason);
    }

    fn ended_at(&self) -> Option<Instant> {
        lock(&self.state).ended_at()
    }

    fn join(&self, deadline: Deadline) -> Result<(), Vec<Thread>> {
        self.wait_for_end(deadline)
    }
}
