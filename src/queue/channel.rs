//! Moves a queue's items. An item that a put accepted is delivered or released, exactly once,
//! and the end of the stream is never reported ahead of it.
//!
//! crossbeam's channel carries the items, and is only ever tried: the waiting is ours, so
//! that it can be cancelled. The channel moves its indices with `SeqCst`, as [`Event`] requires.
//!
//! [`Event`]: crate::sync::Event

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::state::{ABANDONED, CANCELLED, ENDED, QueueState, Stripe, StripedCounter};
use crate::registry::Listed;
use crate::sync::{self, AtomicUsize, Event, Receiver, Sender, clean_up};
use crate::{Deadline, Error, Result, Status, memory};

/// A capacity or a depth without a bound.
pub const UNBOUNDED: usize = usize::MAX;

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
    pub(crate) state: Arc<QueueState>,
    sender: Sender<T>,
    receiver: Receiver<T>,
    /// The places taken, where the channel does not keep a fixed bound itself. A resizable queue
    /// goes by its counts, so that it pays nothing while it has no bound.
    taken: Option<Box<CachePadded<AtomicUsize>>>,
    is_ring: bool,
    /// Whether it was [`memory::LONG`] when a producer last looked. Only a hint, so not loom's.
    is_long: std::sync::atomic::AtomicBool,
    /// Whether the two sides need one lock to run, as Python's threads do.
    shares_a_lock: bool,
    release: Release<T>,
}

impl<T> Channel<T> {
    pub(crate) fn new(state: Arc<QueueState>, release: Release<T>, shares_a_lock: bool) -> Self {
        let (capacity, is_fixed) = (state.capacity(), !state.is_resizable);
        let is_ring = is_fixed && capacity <= LARGEST_RING_BYTES / size_of::<(usize, T)>();
        let (sender, receiver) = match is_ring {
            true => sync::bounded(capacity),
            false => sync::unbounded(),
        };
        Self {
            taken: (is_fixed && !is_ring && capacity != UNBOUNDED).then(Box::default),
            is_ring,
            is_long: false.into(),
            state,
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
    pub(crate) fn put(
        &self,
        stripe: Stripe,
        item: T,
        timeout: Duration,
    ) -> Result<(), PutError<T>> {
        if !self.is_ring
            && let Err(error) = self.may_grow(stripe)
        {
            return Err(PutError { item, error });
        }
        match self.try_put(stripe, item) {
            Ok(()) => Ok(()),
            Err(item) => self.put_slowly(stripe, item, timeout),
        }
    }

    #[inline]
    fn may_grow(&self, stripe: Stripe) -> Result<()> {
        let puts = self.state.produced.stripe(stripe).load(Relaxed);
        let mut is_long = self.is_long.load(Relaxed);
        if puts.is_multiple_of(PUTS_PER_LOOK) && is_long != (self.len() >= memory::LONG) {
            is_long = !is_long;
            self.is_long.store(is_long, Relaxed);
        }
        // A queue that has ended says so, and a full one is waited for.
        if is_long && self.state.flags() == 0 && self.has_room() {
            // The hint goes stale while puts are refused.
            return memory::check_headroom().or_else(|refusal| match self.len() < memory::LONG {
                true => Ok(()),
                false => Err(refusal),
            });
        }
        Ok(())
    }

    #[inline(always)]
    fn try_put(&self, stripe: Stripe, item: T) -> Result<(), T> {
        let state = &*self.state;
        // Counted first: either this put sees the end, or the consumers see that it is under way.
        let produced = state.produced.stripe(stripe);
        produced.fetch_add(1, SeqCst);
        let sent = match state.flags() {
            0 if !state.is_resizable || state.fits(0) => self.send(item),
            _ => Err(item),
        };
        if sent.is_err() {
            produced.fetch_sub(1, SeqCst);
            // This attempt may have hidden a free place from another producer.
            if state.is_resizable && state.fits(1) {
                state.room.notify_one();
            }
            return sent;
        }
        state.items.notify_one();
        // Either the last consumer's sweep finds the item, or this finds its flag.
        if state.flags() & ABANDONED != 0 {
            self.release_queued();
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&self, item: T) -> Result<(), T> {
        if let Some(taken) = &self.taken
            && taken.fetch_add(1, SeqCst) >= self.state.capacity()
        {
            // This attempt may have hidden a free place from another producer.
            taken.fetch_sub(1, SeqCst);
            self.state.room.notify_one();
            return Err(item);
        }
        self.sender.try_send(item).map_err(|full| full.into_inner())
    }

    fn has_room(&self) -> bool {
        match &self.taken {
            Some(taken) => taken.load(SeqCst) < self.state.capacity(),
            None if self.state.is_resizable => self.state.fits(1),
            None => !self.sender.is_full(),
        }
    }

    #[inline(never)]
    fn put_slowly(
        &self,
        stripe: Stripe,
        mut item: T,
        timeout: Duration,
    ) -> Result<(), PutError<T>> {
        let state = &*self.state;
        let deadline = Deadline::after(timeout);
        let ready = || state.flags() != 0 || self.has_room();
        let contender = || self.contender(&state.items, &state.consumed);
        let error = loop {
            if state.flags() != 0 {
                break state.refusal();
            }
            if !state.room.wait(deadline, ready, contender) {
                break FULL;
            }
            match self.try_put(stripe, item) {
                Ok(()) => return Ok(()),
                Err(refused) => item = refused,
            }
        };
        Err(PutError { item, error })
    }

    /// The other side's progress, while it is at work and holds the shared lock.
    fn contender(&self, waits_on: &Event, progress: &StripedCounter) -> Option<u64> {
        let is_contender = self.shares_a_lock && self.state.flags() == 0 && !waits_on.has_waiters();
        is_contender.then(|| progress.total())
    }

    #[inline]
    pub(crate) fn get(&self, stripe: Stripe, timeout: Duration) -> Result<T> {
        match self.try_get(stripe) {
            Some(item) => Ok(item),
            None => self.get_slowly(stripe, timeout),
        }
    }

    #[inline(always)]
    fn try_get(&self, stripe: Stripe) -> Option<T> {
        let state = &*self.state;
        if state.flags() & CANCELLED != 0 {
            return None;
        }
        let item = self.receiver.try_recv().ok()?;
        state.consumed.stripe(stripe).fetch_add(1, SeqCst);
        if let Some(taken) = &self.taken {
            taken.fetch_sub(1, SeqCst);
        }
        state.room.notify_one();
        Some(item)
    }

    #[inline(never)]
    fn get_slowly(&self, stripe: Stripe, timeout: Duration) -> Result<T> {
        let state = &*self.state;
        let deadline = Deadline::after(timeout);
        let ready = || state.flags() != 0 || !self.receiver.is_empty();
        let contender = || self.contender(&state.room, &state.produced);
        loop {
            let flags = state.flags();
            if flags & CANCELLED != 0 || flags & ENDED != 0 && self.is_drained() {
                return Err(state.refusal());
            }
            if flags & ENDED != 0 {
                // A put or a get on another thread is a few instructions from its end.
                sync::yield_now();
            } else if !state.items.wait(deadline, ready, contender) {
                return Err(EMPTY);
            }
            if let Some(item) = self.try_get(stripe) {
                return Ok(item);
            }
        }
    }

    /// After the end: whether every put that was, or may still be, accepted has been received.
    fn is_drained(&self) -> bool {
        self.state.consumed.total() == self.state.produced.total()
    }

    /// No consumer is left: cancels, and releases what is queued or about to be.
    pub(crate) fn abandon(&self, reason: &Error) {
        self.state.cancel(reason);
        self.state.raise(ABANDONED);
        self.release_queued();
    }

    #[cold]
    fn release_queued(&self) {
        while let Ok(item) = self.receiver.try_recv() {
            self.state.released.fetch_add(1, SeqCst);
            self.release.release(item);
        }
    }

    pub(crate) fn release(&self, item: T) {
        self.release.release(item);
    }
}

impl<T> Drop for Channel<T> {
    fn drop(&mut self) {
        drop(self.state.take_end());
    }
}

/// An item that a queue did not take, and why.
pub struct PutError<T> {
    /// The item, which is the caller's again.
    pub item: T,
    /// Why it was refused.
    pub error: Error,
}

impl<T> From<PutError<T>> for Error {
    fn from(refused: PutError<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Debug for PutError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for PutError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for PutError<T> {}
