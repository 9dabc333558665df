//! Reads a source ahead on a thread of its own: `depth` items queued, and at most one more in hand.
//!
//! Dropping a prefetcher stops its thread, closes its source and drops what was read ahead. A
//! failure from before the stop that the consumer never got is printed.
//!
//! It may import `queue`, `registry`, `sync` and `os`.
//!
//! ```
//! use unhang::prefetch::{self, Source};
//!
//! let source = Source::epochs(|epoch| (epoch < 2).then_some(0..3));
//! let mut batches = prefetch::Options::new().depth(4).start(source)?;
//! for _ in 0..2 {
//!     let epoch: Vec<u32> = batches.by_ref().collect::<Result<_, _>>()?;
//!     assert_eq!(epoch, [0, 1, 2]);
//! }
//! assert_eq!(batches.position()?.consumed, 6);
//! # Ok::<(), unhang::Error>(())
//! ```

mod source;

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use source::Source;
pub(crate) use source::{Interrupt, Reader};

use crate::os::fork::Origin;
use crate::queue::{self, CLOSED, Channel, QueueState, Release, Stripe};
use crate::registry::current::{self, Work, WorkScope};
use crate::registry::{Kind, Listed, Listing, State, Stats, Thread, activity, threads};
use crate::sync::hooks::{self, Hooks, ThreadHooks};
use crate::sync::{AtomicU64, Mutex, lock};
use crate::{Deadline, Error, Result, Status};

const CANCELLED: Error = Error::fixed(Status::Cancelled, "the prefetcher was cancelled");
const EPOCH_ENDED: Error = Error::fixed(Status::Closed, "the epoch has ended");

/// How to make a prefetcher.
#[derive(Clone, Default)]
pub struct Options {
    pub(crate) depth: Option<usize>,
    pub(crate) name: String,
    pub(crate) hooks: Hooks,
    pub(crate) stop_timeout: Option<Duration>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most items that are queued: 16 by default, or [`queue::UNBOUNDED`].
    pub fn depth(mut self, depth: usize) -> Self {
        self.depth = Some(depth);
        self
    }

    /// Its name, and its thread's.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Code to run on its thread.
    pub fn hooks(mut self, hooks: impl ThreadHooks) -> Self {
        self.hooks = Some(Arc::new(hooks));
        self
    }

    /// How long dropping it waits for its thread: 1 s by default. Zero only signals.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.stop_timeout = Some(timeout);
        self
    }

    /// Starts reading `source`.
    pub fn start<T: Send + 'static>(self, source: Source<T>) -> Result<Prefetch<T>> {
        let depth = queue::at_least_one(self.depth.unwrap_or(queue::DEFAULT_CAPACITY), "depth")?;
        let control = Arc::new(Control {
            queue: Arc::new(QueueState::new(depth, true)),
            interrupt: source.interrupt.clone(),
            thread: OnceLock::new(),
            ends_queued: AtomicU64::new(0),
            last_end: Mutex::default(),
        });
        let release = source.release.clone();
        let release = Release::with(move |entry| {
            if let Entry::Item(item) = entry {
                release.release(item);
            }
        });
        let shares_a_lock = hooks::shares_a_lock(&self.hooks);
        let shared = Arc::new(Shared {
            channel: Channel::new(control.queue.clone(), release, shares_a_lock),
            listing: Listing::new(Kind::Prefetch, &self.name, control.clone()),
            control,
        });
        let (own, hooks) = (shared.clone(), self.hooks);
        let thread = Thread::spawn(shared.listing.name(), move || {
            hooks::run_with_hooks(hooks, 0, |started| own.run(source, started));
        })?;
        let thread = shared.control.thread.get_or_init(|| thread);
        if shared.control.is_cancelled() {
            thread.note_told_to_stop();
        }
        Ok(Prefetch {
            shared,
            stop_timeout: self.stop_timeout.unwrap_or(threads::STOP_TIMEOUT),
            origin: Origin::current(),
            iteration: queue::Iteration::default(),
        })
    }
}

/// How far the consumer has come, which is what a checkpoint needs. Read-ahead does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// How many ends of epochs it has been given. A source without epochs stays in epoch 0.
    pub epoch: u64,
    /// The items that it has been given since the last of those.
    pub consumed_in_epoch: u64,
    /// All the items that it has been given.
    pub consumed: u64,
}

enum Entry<T> {
    Item(T),
    EndOfEpoch(EndOfEpoch),
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct EndOfEpoch {
    epochs: u64,
    items: u64,
}

struct Control {
    queue: Arc<QueueState>,
    interrupt: Arc<Interrupt>,
    thread: OnceLock<Thread>,
    /// The queue counts the ends of epochs with the items. These two take them out again.
    ends_queued: AtomicU64,
    last_end: Mutex<EndOfEpoch>,
}

impl Control {
    fn position(&self) -> Position {
        let end = *lock(&self.last_end);
        let consumed = self.queue.consumed().saturating_sub(end.epochs);
        Position {
            epoch: end.epochs,
            consumed_in_epoch: consumed.saturating_sub(end.items),
            consumed,
        }
    }
}

impl Listed for Control {
    fn describe(&self, stats: &mut Stats) {
        self.queue.describe(stats);
        stats.consumed = self.position().consumed;
        stats.produced = stats.produced.saturating_sub(self.ends_queued.load(SeqCst));
        stats.queued = (stats.queued).min(stats.produced.saturating_sub(stats.consumed));
        let thread = self.thread.get();
        stats.threads = thread.is_some_and(Thread::is_running).into();
        if thread.is_some_and(Thread::is_stuck) {
            stats.state = State::Stuck;
        }
    }

    fn cancel(&self, reason: &Error) {
        self.queue.cancel(reason);
        self.thread.get().inspect(|own| own.note_told_to_stop());
        self.interrupt.fire();
    }

    fn is_read_ahead(&self) -> bool {
        true
    }

    fn part(&self) -> Option<Range<usize>> {
        Some(activity::extent(&*self.queue))
    }
}

impl Work for Control {
    fn is_cancelled(&self) -> bool {
        self.queue.is_cancelled()
    }

    fn abandon(&self) {
        self.cancel(&current::ABANDONED);
    }
}

struct Shared<T> {
    channel: Channel<Entry<T>>,
    control: Arc<Control>,
    listing: Listing,
}

impl<T> Shared<T> {
    /// A failure goes out before the close, which may hang. A clean end goes out after it.
    fn run(&self, mut source: Source<T>, started: Result<()>) {
        let _scope = WorkScope::begin(self.control.clone());
        let queue = &self.control.queue;
        if let Err(failure) = started.and_then(|()| self.read_ahead(&mut source))
            && queue.end(&failure).is_ok()
        {
            (queue.uncollected).note_failure("prefetcher", self.listing.name(), &failure);
        }
        let _ = queue.end(&source.close().err().unwrap_or(CLOSED));
    }

    fn read_ahead(&self, source: &mut Source<T>) -> Result<()> {
        let mut count = EndOfEpoch::default();
        while !self.control.is_cancelled() {
            if let Some(item) = source.read()? {
                count.items += 1;
                self.put(Entry::Item(item))?;
                continue;
            }
            count.epochs += 1;
            if !source.has_epochs() || !self.put(Entry::EndOfEpoch(count))? {
                break;
            }
            self.control.ends_queued.fetch_add(1, SeqCst);
            if self.control.is_cancelled() || !source.restart()? {
                break;
            }
        }
        Ok(())
    }

    /// Whether the entry is still wanted. One that there is no memory for fails the stream.
    fn put(&self, entry: Entry<T>) -> Result<bool> {
        let Err(refused) = self.channel.put(Stripe::default(), entry, Duration::MAX) else {
            return Ok(true);
        };
        self.channel.release(refused.item);
        match refused.error.status() {
            Status::Exhausted => Err(refused.error),
            _ => Ok(false),
        }
    }
}

/// A source that is being read ahead. As an iterator it stops at the end of each epoch.
pub struct Prefetch<T> {
    shared: Arc<Shared<T>>,
    stop_timeout: Duration,
    origin: Origin,
    iteration: queue::Iteration,
}

impl<T: Send + 'static> Prefetch<T> {
    /// Starts reading `items` ahead, with the default [`Options`].
    pub fn new(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Result<Self> {
        Options::new().start(Source::new(items))
    }
}

impl<T> Prefetch<T> {
    /// Waits for an item. It gives [`Status::Closed`] once at the end of each epoch, and for ever
    /// after the last.
    #[inline]
    pub fn get(&self) -> Result<T> {
        self.get_timeout(Duration::MAX)
    }

    /// As [`Prefetch::get`], but gives up with [`Status::Timeout`]. Zero tries once.
    #[inline]
    pub fn get_timeout(&self, timeout: Duration) -> Result<T> {
        self.origin.check()?;
        match self.shared.channel.get(Stripe::default(), timeout)? {
            Entry::Item(item) => Ok(item),
            Entry::EndOfEpoch(end) => {
                let mut last = lock(&self.shared.control.last_end);
                *last = end.max(*last);
                Err(EPOCH_ENDED)
            }
        }
    }

    /// How far the consumer has come. It is exact while no `get` is under way.
    pub fn position(&self) -> Result<Position> {
        self.origin.check().map(|()| self.shared.control.position())
    }

    /// Wakes every waiter with [`Status::Cancelled`], and interrupts the source. It only signals.
    pub fn cancel(&self) -> Result<()> {
        self.origin
            .check()
            .map(|()| self.shared.control.cancel(&CANCELLED))
    }

    /// Waits until the source is closed and the thread is gone. On that thread it returns at once.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.origin.check()?;
        let (control, deadline) = (&self.shared.control, Deadline::after(timeout));
        let left = threads::not_joined(control.thread.get(), deadline);
        if left.is_empty() || control.is_cancelled() {
            return threads::mark_stuck(left, deadline);
        }
        let name = self.shared.listing.name();
        let message = format!("prefetcher {name:?} is still reading; cancel it, or take its items");
        Err(Error::new(Status::Timeout, message))
    }

    /// Its line of the census.
    pub fn stats(&self) -> Result<Stats> {
        self.shared.listing.stats()
    }
}

impl<T> Iterator for Prefetch<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let result = (!self.iteration.is_over()).then(|| self.get())?;
        self.iteration.pass_on(result)
    }
}

impl<T> Drop for Prefetch<T> {
    fn drop(&mut self) {
        if self.cancel().is_err() {
            return std::mem::forget(self.shared.clone());
        }
        self.shared.channel.abandon(&CANCELLED);
        let thread = self.shared.control.thread.get();
        let signalled = thread.and_then(Thread::told_to_stop);
        threads::wait_or_report(self.stop_timeout, signalled, |deadline| {
            threads::not_joined(thread, deadline)
        });
        self.shared.control.queue.uncollected.print();
    }
}
