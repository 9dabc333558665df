//! A map as its consumer and the registry see it: how it is made, read and stopped.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::Pool;
use super::mapping::{Events, Mapping};
use super::state::{self, Callbacks, MapState, Role};
use super::window::{Results, Window};
use crate::os::fork::Origin;
use crate::prefetch::Source;
use crate::queue::{self, Release};
use crate::registry::{Kind, Listed, Listing, State, Stats, Thread, Uncollected, exit, threads};
use crate::sync::hooks::{self, Blocking, Hooks, ThreadHooks};
use crate::sync::{Event, Mutex, lock};
use crate::{Deadline, Error, Result, Status};

const CANCELLED: Error = Error::fixed(Status::Cancelled, "the map was cancelled");
/// How long results may gather while every core works for the map.
const GATHERING: Duration = Duration::from_millis(1);

/// How to make a map.
///
/// ```
/// use unhang::pool::{MapOptions, Pool};
/// use unhang::prefetch::Source;
///
/// let pool = Pool::new(2)?;
/// let options = MapOptions::new().unordered(true).in_flight(4);
/// let lengths = options.start(&pool, Source::new(["a", "bc"]), |text| Ok(text.len()))?;
/// assert_eq!(lengths.sum::<Result<usize, _>>()?, 3);
/// # Ok::<(), unhang::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct MapOptions {
    pub(crate) in_flight: Option<usize>,
    pub(crate) name: String,
    pub(crate) is_unordered: bool,
    pub(crate) has_source_thread: bool,
    pub(crate) source_hooks: Hooks,
    pub(crate) stop_timeout: Option<Duration>,
}

impl MapOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most items that are taken from the source and not yet consumed. By default twice the
    /// workers, and at least 16.
    pub fn in_flight(mut self, items: usize) -> Self {
        self.in_flight = Some(items);
        self
    }

    /// Its name in the census.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Whether results come as they are completed, and not in the source's order.
    pub fn unordered(mut self, is_unordered: bool) -> Self {
        self.is_unordered = is_unordered;
        self
    }

    /// Whether the source gets a thread of its own. Otherwise the workers take turns at it, and a
    /// source that blocks holds one of them.
    pub fn source_thread(mut self, has_one: bool) -> Self {
        self.has_source_thread = has_one;
        self
    }

    /// Gives the source a thread of its own, with code to run on it.
    pub fn source_hooks(mut self, hooks: impl ThreadHooks) -> Self {
        self.source_hooks = Some(Arc::new(hooks));
        self.source_thread(true)
    }

    /// How long dropping it waits for work that is under way: 1 s by default. Zero only signals.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.stop_timeout = Some(timeout);
        self
    }

    /// Starts to map `apply` over `source`. The map keeps the pool's threads alive.
    pub fn start<I: Send + 'static, O: Send + 'static>(
        self,
        pool: &Pool,
        source: Source<I>,
        apply: impl Fn(I) -> Result<O> + Send + Sync + 'static,
    ) -> Result<Map<O>> {
        self.start_with(pool, source, Box::new(apply), Release::DROP)
    }

    pub(crate) fn start_with<I: Send + 'static, O: Send + 'static>(
        self,
        pool: &Pool,
        source: Source<I>,
        apply: Box<dyn Fn(I) -> Result<O> + Send + Sync>,
        release: Release<O>,
    ) -> Result<Map<O>> {
        let workers = pool.workers()?;
        let usual = queue::DEFAULT_CAPACITY.max(2 * workers.count);
        let limit = queue::at_least_one(self.in_flight.unwrap_or(usual), "in_flight")?;
        let state = MapState::new(Window::new(limit, !self.is_unordered));
        let mapping = Arc::new_cyclic(|own| Mapping {
            own: own.clone(),
            name: Kind::Map.name_unless(&self.name).to_owned(),
            uncollected: Uncollected::default(),
            pool: workers.clone(),
            interrupt: source.interrupt.clone(),
            reader: OnceLock::new(),
            cleaner: OnceLock::new(),
            state: CachePadded::new(Mutex::new(state)),
            events: Events::new(workers),
        });
        exit::arm();
        workers.add_map(&mapping)?;
        let listing = Arc::new(Listing::new(Kind::Map, &self.name, mapping.clone()));
        lock(&mapping.state).callbacks = Some(Arc::new(Callbacks {
            apply,
            release_input: source.release.clone(),
            release_output: release.clone(),
            _listed_while_it_lives: listing.clone(),
        }));
        if self.has_source_thread {
            start_reader(&mapping, listing.name(), source, self.source_hooks)?;
        } else {
            mapping.update(|state| state.idle_source = Some(Box::new(source)));
        }
        Ok(Map {
            output: mapping,
            release,
            listing,
            stop_timeout: self.stop_timeout.unwrap_or(threads::STOP_TIMEOUT),
            origin: Origin::current(),
            iteration: queue::Iteration::default(),
        })
    }
}

impl Pool {
    /// Maps `apply` over `items`, in order, with the default [`MapOptions`].
    pub fn map<I: Send + 'static, O: Send + 'static>(
        &self,
        items: impl IntoIterator<Item = I, IntoIter: Send + 'static>,
        apply: impl Fn(I) -> Result<O> + Send + Sync + 'static,
    ) -> Result<Map<O>> {
        MapOptions::new().start(self, Source::new(items), apply)
    }
}

fn start_reader<I: Send + 'static, O: Send + 'static>(
    mapping: &Arc<Mapping<I, O>>,
    name: &str,
    source: Source<I>,
    hooks: Hooks,
) -> Result<()> {
    let own = mapping.clone();
    let thread = Thread::spawn(&format!("{name}-source"), move || {
        hooks::run_with_hooks(hooks, 0, |started| own.read_ahead(source, started));
    });
    let thread = thread.inspect_err(|_| {
        mapping.update(|state| state.is_source_closed = true);
        mapping.assist(Role::Cleaner);
    })?;
    let thread = mapping.reader.get_or_init(|| thread);
    if mapping.has(state::CANCELLED) {
        thread.note_told_to_stop();
    }
    Ok(())
}

/// A map without the type of its inputs.
trait MapOutput<O>: Listed {
    fn get(&self, timeout: Duration) -> Result<O>;

    /// Waits until it has finished and its threads are gone, or returns those that hold that up.
    fn join(&self, deadline: Deadline) -> Result<(), Vec<Thread>>;

    fn cancelled_at(&self) -> Option<Instant>;

    /// Takes what no consumer will get, after a cancellation.
    fn abandon_results(&self) -> Results<O>;
}

impl<I: Send + 'static, O: Send + 'static> Mapping<I, O> {
    fn take(&self) -> Option<Result<O>> {
        let taken = self.has(state::RESULT).then(|| {
            self.update(|state| match &state.cancelled {
                Some((reason, _)) => Some(Err(reason.clone())),
                None => state.window.take(),
            })
        });
        Some(taken??.map_err(|end| {
            // A broken pool stops its maps with its own failure.
            if end.status() == Status::Failed && self.pool.stopped().is_some() {
                self.pool.uncollected.collect();
            }
            self.uncollected.deliver(end)
        }))
    }

    /// To be woken for each result would take a tenth of the workers' time from short items.
    fn wait_for_result(&self, deadline: Deadline) -> bool {
        let (result, has_result) = (&self.events.result, || self.has(state::RESULT));
        let _blocking = (deadline != Deadline::Now).then(Blocking::begin);
        // A lone worker may be blocked in the source, with no other to say so.
        if let Some(slack) = self.events.slack.as_ref().filter(|_| self.pool.count > 1) {
            let is_worker_idle = || self.events.work.has_waiters() && has_result();
            let soon = deadline.min(Deadline::after(GATHERING));
            slack.give_way(soon, || self.has(state::SLACK) || is_worker_idle());
        }
        has_result() || result.wait(deadline, has_result, || self.contender(false))
    }

    /// A worker's wait for its own pool's map, which may have no other worker to count on.
    fn wait_or_help(&self, deadline: Deadline) -> bool {
        let (help, has_result) = (&self.events.help, || self.has(state::RESULT));
        if !self.has(state::STALLED) {
            return help.wait(
                deadline,
                || self.has(state::RESULT | state::STALLED),
                || None,
            );
        }
        match self.pool.deference(deadline) {
            Some(soon) => help.wait(soon, has_result, || None) || !deadline.has_passed(),
            None => {
                self.assist(Role::Helper);
                true
            }
        }
    }
}

impl<I: Send + 'static, O: Send + 'static> MapOutput<O> for Mapping<I, O> {
    fn get(&self, timeout: Duration) -> Result<O> {
        if let Some(result) = self.take() {
            return result;
        }
        let (deadline, helps) = (Deadline::after(timeout), self.pool.is_own_thread());
        while match helps {
            true => self.wait_or_help(deadline),
            false => self.wait_for_result(deadline),
        } {
            if let Some(result) = self.take() {
                return result;
            }
        }
        Err(queue::EMPTY)
    }

    fn join(&self, deadline: Deadline) -> Result<(), Vec<Thread>> {
        self.wait_for_end(deadline)
    }

    fn cancelled_at(&self) -> Option<Instant> {
        lock(&self.state).cancelled.as_ref().map(|(_, at)| *at)
    }

    fn abandon_results(&self) -> Results<O> {
        // The errors may hold objects of the user's, so they too are dropped outside the lock.
        let ((results, _end), _reason) = self.update(|state| {
            state.has_consumer = false;
            let reason = state.cancelled.as_mut().map(|(reason, _)| reason);
            let reason = reason.map(|reason| std::mem::replace(reason, CANCELLED));
            (state.window.take_results(), reason)
        });
        self.uncollected.print();
        results
    }
}

impl<I: Send + 'static, O: Send + 'static> Listed for Mapping<I, O> {
    fn describe(&self, stats: &mut Stats) {
        let is_stuck = self.active_threads().iter().any(Thread::is_stuck);
        stats.threads = self.reader.get().is_some_and(Thread::is_running).into();
        let waits = [&self.events.result, &self.events.help].into_iter();
        stats.consumer_wait = waits.chain(&self.events.slack).map(Event::waited).sum();
        let state = lock(&self.state);
        let reason = state.cancelled.as_ref().map(|(reason, _)| reason);
        stats.state = match reason.or(state.window.first_failure()).map(Error::status) {
            _ if is_stuck => State::Stuck,
            Some(Status::Cancelled) => State::Cancelled,
            Some(_) => State::Failed,
            None if state.is_source_closed => State::Closed,
            None => State::Running,
        };
        stats.capacity = state.window.limit as u64;
        (stats.produced, stats.consumed) = (state.window.applied, state.window.consumed);
        stats.queued = (stats.produced - stats.consumed) * u64::from(state.has_consumer);
        stats.producer_wait = state.time_full();
    }

    fn cancel(&self, reason: &Error) {
        self.cancel_with(reason);
    }

    fn is_read_ahead(&self) -> bool {
        true
    }

    fn wait_if_stopping(&self, deadline: Deadline) -> Vec<Thread> {
        let left = self
            .has(state::CANCELLED)
            .then(|| self.join(deadline).err());
        left.flatten().unwrap_or_default()
    }
}

/// A function that is being mapped over a source. Dropping it stops that.
///
/// An error or a panic, in the function or in the source, comes after the results before it. One
/// from before the stop that the consumer never got is printed.
pub struct Map<O> {
    output: Arc<dyn MapOutput<O>>,
    release: Release<O>,
    listing: Arc<Listing>,
    stop_timeout: Duration,
    origin: Origin,
    iteration: queue::Iteration,
}

impl<O> Map<O> {
    /// Waits for a result. After the last one it gives [`Status::Closed`], or the failure.
    ///
    /// A worker of the same pool does the work itself if no other is free, so maps may nest.
    pub fn get(&self) -> Result<O> {
        self.get_timeout(Duration::MAX)
    }

    /// As [`Map::get`], but gives up with [`Status::Timeout`]. Zero tries once.
    pub fn get_timeout(&self, timeout: Duration) -> Result<O> {
        self.origin.check()?;
        self.output.get(timeout)
    }

    /// Wakes every waiter with [`Status::Cancelled`], and interrupts the source. It only signals.
    pub fn cancel(&self) -> Result<()> {
        self.origin.check().map(|()| self.output.cancel(&CANCELLED))
    }

    /// Waits until the source is closed and no thread is at work for the map. From the map's own
    /// source or function it returns at once.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.origin.check()?;
        let deadline = Deadline::after(timeout);
        self.output.join(deadline).or_else(|left| {
            if self.output.cancelled_at().is_some() {
                threads::mark_stuck(left, deadline)?;
            }
            let message = format!("map {:?} has not stopped yet", self.listing.name());
            Err(Error::new(Status::Timeout, message))
        })
    }

    /// Its line of the census.
    pub fn stats(&self) -> Result<Stats> {
        self.listing.stats()
    }
}

impl<O> Iterator for Map<O> {
    type Item = Result<O>;

    fn next(&mut self) -> Option<Result<O>> {
        let result = (!self.iteration.is_over()).then(|| self.get())?;
        self.iteration.pass_on(result)
    }
}

impl<O> Drop for Map<O> {
    fn drop(&mut self) {
        if self.cancel().is_err() {
            return std::mem::forget((self.output.clone(), self.listing.clone()));
        }
        let results = self.output.abandon_results().into_iter().flatten();
        (results.flatten()).for_each(|result| self.release.release(result));
        threads::wait_or_report(self.stop_timeout, self.output.cancelled_at(), |deadline| {
            self.output.join(deadline).err().unwrap_or_default()
        });
    }
}
