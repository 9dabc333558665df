//! A queue with two ends, so that an abandoned consumer cannot strand a producer.
//!
//! When the last [`Producer`] is dropped, consumers get what is queued and then the end. When the
//! last [`Consumer`] is dropped, producers are cancelled and what is queued is dropped. The end and
//! a failure travel beside the items, so they never wait for room.
//!
//! It may import `registry`, `sync` and `os`.
//!
//! ```
//! let (producer, consumer) = unhang::queue::bounded(2)?;
//! let reader = std::thread::spawn(move || (0..).try_for_each(|batch| producer.put(batch)));
//!
//! let first: Vec<u32> = consumer.take(3).collect::<Result<_, _>>()?;
//! assert_eq!(first, [0, 1, 2]);
//! assert!(reader.join().unwrap().is_err()); // The endless reader was cancelled.
//! # Ok::<(), unhang::Error>(())
//! ```

mod channel;
#[cfg(all(test, loom))]
mod models;
mod state;

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

pub(crate) use channel::{Channel, EMPTY, Release};
pub use channel::{PutError, UNBOUNDED};
pub(crate) use state::{CLOSED, QueueState, Stripe};

use crate::os::fork::Origin;
use crate::registry::{Kind, Listed, Listing, Stats};
use crate::sync::AtomicUsize;
use crate::{Error, Result, Status};

pub(crate) const DEFAULT_CAPACITY: usize = 16;
const CANCELLED: Error = Error::fixed(Status::Cancelled, "the queue was cancelled");
const NO_CONSUMER: Error = Error::fixed(Status::Cancelled, "the queue has no consumer left");

/// A queue of at most `capacity` items. A huge capacity costs no memory up front.
pub fn bounded<T>(capacity: usize) -> Result<(Producer<T>, Consumer<T>)> {
    Options::new().capacity(capacity).open()
}

pub(crate) fn at_least_one(count: usize, name: &str) -> Result<usize> {
    match count {
        0 => Err(Error::invalid(format!("{name} is 0; pass 1 or more"))),
        _ => Ok(count),
    }
}

/// How to make a queue.
#[derive(Clone, Debug, Default)]
pub struct Options {
    capacity: Option<usize>,
    name: String,
    cancel_on_failure: bool,
    shares_a_lock: bool,
    resizable: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most items that it holds: 16 by default, or [`UNBOUNDED`].
    pub fn capacity(mut self, capacity: usize) -> Self {
        self.capacity = Some(capacity);
        self
    }

    /// Its name in the census.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Whether the job's failure cancels it. By default it does not, as it may carry a checkpoint.
    pub fn cancel_on_failure(mut self, cancel: bool) -> Self {
        self.cancel_on_failure = cancel;
        self
    }

    /// Whether its users let go of one lock, such as Python's GIL, only to wait here. They then take
    /// turns in runs of items, so that the lock seldom changes hands.
    pub fn shares_a_lock(mut self, shares: bool) -> Self {
        self.shares_a_lock = shares;
        self
    }

    /// Whether [`Producer::set_capacity`] may be called. Such a queue is a little slower.
    pub fn resizable(mut self, resizable: bool) -> Self {
        self.resizable = resizable;
        self
    }

    /// Makes the queue.
    pub fn open<T>(self) -> Result<(Producer<T>, Consumer<T>)> {
        self.open_with(Release::DROP)
    }

    pub(crate) fn open_with<T>(self, release: Release<T>) -> Result<(Producer<T>, Consumer<T>)> {
        let capacity = at_least_one(self.capacity.unwrap_or(DEFAULT_CAPACITY), "capacity")?;
        let state = QueueState::new(capacity, self.cancel_on_failure);
        let state = Arc::new(state.resizable(self.resizable));
        let shared = Arc::new(Shared {
            listing: Listing::new(Kind::Queue, &self.name, state.clone()),
            channel: Channel::new(state, release, self.shares_a_lock),
            producers: Side::default(),
            consumers: Side::default(),
        });
        let origin = Origin::current();
        Ok((
            Producer(End::join(&shared, &shared.producers, origin)),
            Consumer(
                End::join(&shared, &shared.consumers, origin),
                Iteration::default(),
            ),
        ))
    }
}

struct Shared<T> {
    channel: Channel<T>,
    producers: Side,
    consumers: Side,
    listing: Listing,
}

#[derive(Default)]
struct Side {
    handles: AtomicUsize,
    ever: AtomicUsize,
}

struct End<T> {
    shared: Arc<Shared<T>>,
    stripe: Stripe,
    origin: Origin,
}

impl<T> End<T> {
    fn join(shared: &Arc<Shared<T>>, side: &Side, origin: Origin) -> Self {
        // Relaxed: the handle that is being cloned keeps the count above zero.
        side.handles.fetch_add(1, Relaxed);
        Self {
            shared: shared.clone(),
            stripe: Stripe(side.ever.fetch_add(1, Relaxed)),
            origin,
        }
    }

    /// Returns whether this was the side's last handle. A forked child leaves everything alone.
    fn leave(&self, side: &Side) -> bool {
        if self.origin.is_inherited() {
            std::mem::forget(self.shared.clone());
            return false;
        }
        // AcqRel: the last handle must see what the others did.
        side.handles.fetch_sub(1, AcqRel) == 1
    }

    #[inline]
    fn channel(&self) -> Result<&Channel<T>> {
        self.origin.check().map(|()| &self.shared.channel)
    }

    fn cancel(&self) -> Result<()> {
        self.channel()
            .map(|channel| channel.state.cancel(&CANCELLED))
    }
}

/// The end that items go into. One that is dropped by a panic fails the queue, so that a cut-off
/// stream never looks like a whole one.
pub struct Producer<T>(End<T>);

impl<T> Producer<T> {
    /// Waits for room, and adds `item`. It comes back if the queue is closed, failed or cancelled.
    #[inline]
    pub fn put(&self, item: T) -> Result<(), PutError<T>> {
        self.put_timeout(item, Duration::MAX)
    }

    /// As [`Producer::put`], but gives up with [`Status::Timeout`]. Zero tries once.
    #[inline]
    pub fn put_timeout(&self, item: T, timeout: Duration) -> Result<(), PutError<T>> {
        match self.0.channel() {
            Ok(channel) => channel.put(self.0.stripe, item, timeout),
            Err(error) => Err(PutError { item, error }),
        }
    }

    /// Changes the bound of a [resizable](Options::resizable) queue, and wakes the puts that now
    /// fit. Items beyond a lower bound stay, and puts wait until they are gone.
    pub fn set_capacity(&self, capacity: usize) -> Result<()> {
        let state = &self.0.channel()?.state;
        if !state.is_resizable {
            return Err(Error::invalid(
                "this queue's capacity is fixed; make it resizable",
            ));
        }
        at_least_one(capacity, "capacity").map(|capacity| state.set_capacity(capacity))
    }

    /// Ends the stream for all producers, and wakes those that wait. Consumers get what is queued.
    pub fn close(&self) -> Result<()> {
        self.0
            .channel()
            .map(|channel| _ = channel.state.end(&CLOSED))
    }

    /// Ends the stream with a failure, which consumers get after what is queued, and from then on.
    ///
    /// The first failure is kept. If the queue was closed or cancelled before, no consumer will see
    /// this one, and the call says so. If no call is ever given it, it is printed.
    pub fn fail(&self, failure: Error) -> Result<()> {
        let failure = match failure.status() {
            Status::Failed => failure,
            _ => Error::failed(failure.message()),
        };
        let (state, name) = (&self.0.channel()?.state, self.0.shared.listing.name());
        let ended = state.end(&failure);
        match ended.inspect(|()| state.uncollected.note_failure("queue", name, &failure)) {
            Err(earlier) if earlier.status() == Status::Failed => Ok(()),
            outcome => outcome,
        }
    }

    /// Wakes every waiter on both ends with [`Status::Cancelled`]. It only signals.
    pub fn cancel(&self) -> Result<()> {
        self.0.cancel()
    }

    /// The queue's line of the census.
    pub fn stats(&self) -> Result<Stats> {
        self.0.shared.listing.stats()
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        self.0.channel().map(|_| self.clone())
    }
}

impl<T> Clone for Producer<T> {
    fn clone(&self) -> Self {
        let End { shared, origin, .. } = &self.0;
        Self(End::join(shared, &shared.producers, *origin))
    }
}

impl<T> Drop for Producer<T> {
    fn drop(&mut self) {
        // The panic hook has printed this failure already.
        if std::thread::panicking()
            && let Ok(channel) = self.0.channel()
        {
            let _ = (channel.state).end(&Error::fixed(Status::Failed, "a producer panicked"));
        }
        if self.0.leave(&self.0.shared.producers) {
            let _ = self.close();
        }
    }
}

/// The end that items come out of. As an iterator it stops at the clean end, or after it has given
/// an error.
pub struct Consumer<T>(End<T>, Iteration);

impl<T> Consumer<T> {
    /// Waits for an item. After the last one it gives [`Status::Closed`], or the failure.
    #[inline]
    pub fn get(&self) -> Result<T> {
        self.get_timeout(Duration::MAX)
    }

    /// As [`Consumer::get`], but gives up with [`Status::Timeout`]. Zero tries once.
    #[inline]
    pub fn get_timeout(&self, timeout: Duration) -> Result<T> {
        self.0.channel()?.get(self.0.stripe, timeout)
    }

    /// Wakes every waiter on both ends with [`Status::Cancelled`]. It only signals: what is queued
    /// is dropped with the last consumer.
    pub fn cancel(&self) -> Result<()> {
        self.0.cancel()
    }

    pub(crate) fn canceller(&self) -> impl FnOnce() + Send + use<T> {
        let state = self.0.channel().map(|channel| channel.state.clone());
        move || state.into_iter().for_each(|state| state.cancel(&CANCELLED))
    }

    /// How many items are queued.
    pub fn len(&self) -> usize {
        self.0.channel().map_or(0, Channel::len)
    }

    /// Whether no item is queued.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The queue's line of the census.
    pub fn stats(&self) -> Result<Stats> {
        self.0.shared.listing.stats()
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        self.0.channel().map(|_| self.clone())
    }
}

impl<T> Clone for Consumer<T> {
    fn clone(&self) -> Self {
        let End { shared, origin, .. } = &self.0;
        Self(
            End::join(shared, &shared.consumers, *origin),
            Iteration::default(),
        )
    }
}

impl<T> Drop for Consumer<T> {
    fn drop(&mut self) {
        if self.0.leave(&self.0.shared.consumers) {
            self.0.shared.channel.abandon(&NO_CONSUMER);
            self.0.shared.channel.state.uncollected.print();
        }
    }
}

impl<T> Iterator for Consumer<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let result = (!self.1.is_over()).then(|| self.get())?;
        self.1.pass_on(result)
    }
}

/// Turns gets into an iterator's items. It stops after an error too, as the error would repeat, and
/// a loop that skips errors would never end.
#[derive(Default)]
pub(crate) struct Iteration {
    has_just_failed: bool,
}

impl Iteration {
    pub(crate) fn is_over(&mut self) -> bool {
        std::mem::take(&mut self.has_just_failed)
    }

    pub(crate) fn pass_on<T>(&mut self, result: Result<T>) -> Option<Result<T>> {
        if result
            .as_ref()
            .is_err_and(|end| end.status() == Status::Closed)
        {
            return None;
        }
        self.has_just_failed = result.is_err();
        Some(result)
    }
}
