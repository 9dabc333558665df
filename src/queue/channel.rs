//! Moves items through a gate. An item that a put accepted is delivered or released, exactly once,
//! and the end of the stream is never reported ahead of it.
//!
//! crossbeam's channel carries the items, and is only ever tried: the waiting is the gate's, so
//! that it can be cancelled. The channel moves its indices with `SeqCst`, as [`Event`] requires.
//!
//! [`Event`]: crate::sync::Event

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::PutError;
use super::gate::{ABANDONED, CANCELLED, Counter, ENDED, Gate, Lane};
use crate::registry::Listed;
use crate::sync::{self, AtomicUsize, Event, Receiver, Sender, clean_up};
use crate::{Deadline, Error, Result, Status, memory};

/// The largest ring that is allocated up front. A larger queue grows and shrinks with its items.
const LARGEST_RING_BYTES: usize = 256 * 1024;
/// Reading the length touches the consumers' cache line, so a producer seldom does.
const PUTS_PER_LOOK: u64 = 256;

const FULL: Error = Error::fixed(Status::Timeout, "the queue stayed full until the timeout");
pub(crate) const EMPTY: Error = Error::fixed(Status::Timeout, "no item came before the timeout");

/// What becomes of an item that nobody will receive. By default it is dropped.
pub(crate) struct Release<T>(Option<Arc<dyn Fn(T) + Send + Sync>>);

impl<T> Release<T> {
    pub(crate) const DROP: Self = Self(None);

    pub(crate) fn with(release: impl Fn(T) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(release)))
    }

    pub(crate) fn release(&self, item: T) {
        clean_up(|| match &self.0 {
            Some(release) => release(item),
            None => drop(item),
        });
    }
}

impl<T> Clone for Release<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub(crate) struct Channel<T> {
    pub(crate) gate: Arc<Gate>,
    sender: Sender<T>,
    receiver: Receiver<T>,
    /// The places taken, where the channel does not keep the bound itself.
    taken: Option<Box<CachePadded<AtomicUsize>>>,
    is_ring: bool,
    /// Whether it was [`memory::LONG`] when a producer last looked. Only a hint, so not loom's.
    is_long: std::sync::atomic::AtomicBool,
    /// Whether the two sides need one lock to run, as Python's threads do.
    shares_a_lock: bool,
    release: Release<T>,
}

impl<T> Channel<T> {
    pub(crate) fn new(gate: Arc<Gate>, release: Release<T>, shares_a_lock: bool) -> Self {
        let is_ring = gate.capacity <= LARGEST_RING_BYTES / size_of::<(usize, T)>();
        let (sender, receiver) = match is_ring {
            true => sync::bounded(gate.capacity),
            false => sync::unbounded(),
        };
        Self {
            taken: (!is_ring && gate.capacity != super::UNBOUNDED).then(Box::default),
            is_ring,
            is_long: false.into(),
            gate,
            sender,
            receiver,
            shares_a_lock,
            release,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.receiver.len()
    }

    #[inline]
    pub(crate) fn put(&self, lane: Lane, item: T, timeout: Duration) -> Result<(), PutError<T>> {
        if !self.is_ring
            && let Err(error) = self.may_grow(lane)
        {
            return Err(PutError { item, error });
        }
        match self.try_put(lane, item) {
            Ok(()) => Ok(()),
            Err(item) => self.put_slowly(lane, item, timeout),
        }
    }

    #[inline]
    fn may_grow(&self, lane: Lane) -> Result<()> {
        let puts = self.gate.produced.lane(lane).load(Relaxed);
        let mut is_long = self.is_long.load(Relaxed);
        if puts.is_multiple_of(PUTS_PER_LOOK) && is_long != (self.len() >= memory::LONG) {
            is_long = !is_long;
            self.is_long.store(is_long, Relaxed);
        }
        // A queue that has ended says so, and a full one is waited for.
        if is_long && self.gate.flags() == 0 && self.has_room() {
            // The hint goes stale while puts are refused.
            return memory::check_headroom().or_else(|refusal| match self.len() < memory::LONG {
                true => Ok(()),
                false => Err(refusal),
            });
        }
        Ok(())
    }

    #[inline(always)]
    fn try_put(&self, lane: Lane, item: T) -> Result<(), T> {
        let gate = &*self.gate;
        // Counted first: either this put sees the end, or the consumers see that it is under way.
        let produced = gate.produced.lane(lane);
        produced.fetch_add(1, SeqCst);
        let sent = match gate.flags() {
            0 => self.send(item),
            _ => Err(item),
        };
        if sent.is_err() {
            produced.fetch_sub(1, SeqCst);
            return sent;
        }
        gate.items.notify_one();
        // Either the last consumer's sweep finds the item, or this finds its flag.
        if gate.flags() & ABANDONED != 0 {
            self.release_queued();
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&self, item: T) -> Result<(), T> {
        if let Some(taken) = &self.taken
            && taken.fetch_add(1, SeqCst) >= self.gate.capacity
        {
            // This attempt may have hidden a free place from another producer.
            taken.fetch_sub(1, SeqCst);
            self.gate.room.notify_one();
            return Err(item);
        }
        self.sender.try_send(item).map_err(|full| full.into_inner())
    }

    fn has_room(&self) -> bool {
        match &self.taken {
            Some(taken) => taken.load(SeqCst) < self.gate.capacity,
            None => !self.sender.is_full(),
        }
    }

    #[inline(never)]
    fn put_slowly(&self, lane: Lane, mut item: T, timeout: Duration) -> Result<(), PutError<T>> {
        let gate = &*self.gate;
        let deadline = Deadline::after(timeout);
        let ready = || gate.flags() != 0 || self.has_room();
        let rival = || self.rival(&gate.items, &gate.consumed);
        let error = loop {
            if gate.flags() != 0 {
                break gate.refusal();
            }
            if !gate.room.wait(deadline, ready, rival) {
                break FULL;
            }
            match self.try_put(lane, item) {
                Ok(()) => return Ok(()),
                Err(refused) => item = refused,
            }
        };
        Err(PutError { item, error })
    }

    /// The other side's progress, while it is at work and holds the shared lock.
    fn rival(&self, waits_on: &Event, progress: &Counter) -> Option<u64> {
        let is_rival = self.shares_a_lock && self.gate.flags() == 0 && !waits_on.has_waiters();
        is_rival.then(|| progress.total())
    }

    #[inline]
    pub(crate) fn get(&self, lane: Lane, timeout: Duration) -> Result<T> {
        match self.try_get(lane) {
            Some(item) => Ok(item),
            None => self.get_slowly(lane, timeout),
        }
    }

    #[inline(always)]
    fn try_get(&self, lane: Lane) -> Option<T> {
        let gate = &*self.gate;
        if gate.flags() & CANCELLED != 0 {
            return None;
        }
        let item = self.receiver.try_recv().ok()?;
        gate.consumed.lane(lane).fetch_add(1, SeqCst);
        if let Some(taken) = &self.taken {
            taken.fetch_sub(1, SeqCst);
        }
        gate.room.notify_one();
        Some(item)
    }

    #[inline(never)]
    fn get_slowly(&self, lane: Lane, timeout: Duration) -> Result<T> {
        let gate = &*self.gate;
        let deadline = Deadline::after(timeout);
        let ready = || gate.flags() != 0 || !self.receiver.is_empty();
        let rival = || self.rival(&gate.room, &gate.produced);
        loop {
            let flags = gate.flags();
            if flags & CANCELLED != 0 || flags & ENDED != 0 && self.is_drained() {
                return Err(gate.refusal());
            }
            if flags & ENDED != 0 {
                // A put or a get on another thread is a few instructions from its end.
                sync::yield_now();
            } else if !gate.items.wait(deadline, ready, rival) {
                return Err(EMPTY);
            }
            if let Some(item) = self.try_get(lane) {
                return Ok(item);
            }
        }
    }

    /// After the end: whether every put that was, or may still be, accepted has been received.
    fn is_drained(&self) -> bool {
        self.gate.consumed.total() == self.gate.produced.total()
    }

    /// No consumer is left: cancels, and releases what is queued or about to be.
    pub(crate) fn abandon(&self, reason: &Error) {
        self.gate.cancel(reason);
        self.gate.raise(ABANDONED);
        self.release_queued();
    }

    #[cold]
    fn release_queued(&self) {
        while let Ok(item) = self.receiver.try_recv() {
            self.gate.released.fetch_add(1, SeqCst);
            self.release.release(item);
        }
    }

    pub(crate) fn release(&self, item: T) {
        self.release.release(item);
    }
}

impl<T> Drop for Channel<T> {
    fn drop(&mut self) {
        drop(self.gate.take_end());
    }
}
