//! The part of a queue that holds no items: whether it is open, who waits, and the counts.
//!
//! The first of close and failure decides how the stream ends. A cancellation overrides a close,
//! and never hides an earlier failure.

use std::sync::atomic::Ordering::SeqCst;

use crossbeam_utils::CachePadded;

use crate::registry::{Listed, State, Stats, Uncollected};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Event, Mutex, lock};
use crate::{Error, Result, Status};

pub(crate) const CLOSED: Error = Error::fixed(Status::Closed, "the stream has ended");

/// Closed or failed: nothing more goes in.
pub(super) const ENDED: usize = 1;
/// Nothing more comes out either.
pub(super) const CANCELLED: usize = 2;
/// No consumer is left, so whoever finds an item releases it.
pub(super) const ABANDONED: usize = 4;

const STRIPES: usize = if cfg!(loom) { 1 } else { 8 };

/// Which cache line a handle counts on, so that handles do not contend.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stripe(pub(super) usize);

#[derive(Default)]
pub(super) struct StripedCounter([CachePadded<AtomicU64>; STRIPES]);

impl StripedCounter {
    #[inline]
    pub(super) fn stripe(&self, stripe: Stripe) -> &AtomicU64 {
        &self.0[stripe.0 % STRIPES]
    }

    pub(super) fn total(&self) -> u64 {
        self.0.iter().map(|stripe| stripe.load(SeqCst)).sum()
    }
}

#[derive(Default)]
struct Reasons {
    end: Option<Error>,
    cancel: Option<Error>,
}

#[derive(Default)]
pub(crate) struct QueueState {
    capacity: AtomicUsize,
    pub(super) is_resizable: bool,
    has_shrunk: AtomicBool,
    cancel_on_failure: bool,
    flags: AtomicUsize,
    reasons: Mutex<Reasons>,
    pub(crate) uncollected: Uncollected,
    /// A put counts itself before it looks at the flags, and takes that back if it is refused.
    pub(super) produced: StripedCounter,
    pub(super) consumed: StripedCounter,
    pub(super) released: AtomicU64,
    pub(super) room: Event,
    pub(super) items: Event,
}

impl QueueState {
    pub(crate) fn new(capacity: usize, cancel_on_failure: bool) -> Self {
        Self {
            capacity: AtomicUsize::new(capacity),
            cancel_on_failure,
            room: Event::for_ring(capacity),
            items: Event::for_ring(capacity),
            ..Self::default()
        }
    }

    pub(super) fn resizable(self, is_resizable: bool) -> Self {
        Self {
            is_resizable,
            ..self
        }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity.load(SeqCst)
    }

    pub(super) fn set_capacity(&self, capacity: usize) {
        if capacity < self.capacity() {
            self.has_shrunk.store(true, SeqCst);
        }
        self.capacity.store(capacity, SeqCst);
        self.room.notify_all();
    }

    /// Whether `more` fit beside what is queued and the puts under way. It may err towards no.
    #[inline]
    pub(super) fn fits(&self, more: u64) -> bool {
        let capacity = self.capacity();
        capacity == usize::MAX || {
            let consumed = self.consumed.total();
            self.produced.total() + more - consumed <= capacity as u64
        }
    }

    #[inline]
    pub(super) fn flags(&self) -> usize {
        self.flags.load(SeqCst)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.flags() & CANCELLED != 0
    }

    pub(crate) fn consumed(&self) -> u64 {
        self.consumed.total()
    }

    pub(super) fn raise(&self, flag: usize) {
        self.flags.fetch_or(flag, SeqCst);
        self.room.notify_all();
        self.items.notify_all();
    }

    /// Ends the stream with `Closed` or a failure. If it is too late for that, says why.
    pub(crate) fn end(&self, how: &Error) -> Result<()> {
        let mut reasons = lock(&self.reasons);
        if let Some(earlier) = reasons.end.as_ref().or(reasons.cancel.as_ref()) {
            return Err(earlier.clone());
        }
        reasons.end = Some(how.clone());
        drop(reasons);
        self.raise(ENDED);
        Ok(())
    }

    /// What a call gets once a flag is up.
    #[cold]
    pub(super) fn refusal(&self) -> Error {
        let reasons = lock(&self.reasons);
        let failure = reasons.end.as_ref().filter(|end| is_failure(end));
        let reason = failure.or(reasons.cancel.as_ref()).or(reasons.end.as_ref());
        let reason = reason.cloned().unwrap_or(CLOSED);
        drop(reasons);
        self.uncollected.deliver(reason)
    }

    /// Takes the failure out, as it may carry an object of the user's.
    pub(super) fn take_end(&self) -> Option<Error> {
        lock(&self.reasons).end.take()
    }
}

fn is_failure(end: &Error) -> bool {
    end.status() != Status::Closed
}

impl Listed for QueueState {
    fn describe(&self, stats: &mut Stats) {
        let reasons = lock(&self.reasons);
        stats.state = match (&reasons.end, &reasons.cancel) {
            (Some(end), _) if is_failure(end) => State::Failed,
            (_, Some(_)) => State::Cancelled,
            (Some(_), None) => State::Closed,
            (None, None) => State::Running,
        };
        drop(reasons);
        stats.capacity = self.capacity() as u64;
        stats.consumed = self.consumed.total();
        let gone = stats.consumed + self.released.load(SeqCst);
        stats.queued = self.produced.total().saturating_sub(gone);
        // Refused puts count for a moment. Only a queue that has shrunk really holds more.
        if !self.has_shrunk.load(SeqCst) {
            stats.queued = stats.queued.min(stats.capacity);
        }
        stats.produced = gone + stats.queued;
        stats.producer_wait = self.room.waited();
        stats.consumer_wait = self.items.waited();
    }

    fn cancel(&self, reason: &Error) {
        (lock(&self.reasons).cancel).get_or_insert_with(|| reason.clone());
        self.raise(CANCELLED);
    }

    fn is_read_ahead(&self) -> bool {
        self.cancel_on_failure
    }
}
