//! A pool as its owner sees it: all its threads start or none does, and no wait for them is endless.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Job;
use super::workers::{Workers, cores};
use crate::os::fork::Origin;
use crate::registry::{Kind, Listed, Listing, Stats, Thread, current, threads};
use crate::sync::hooks::{self, Hooks, ThreadHooks};
use crate::{Deadline, Error, Result, Status};

/// The most workers that a pool may have.
pub const MOST_WORKERS: usize = 4096;

pub(super) const CANCELLED: Error = Error::fixed(Status::Cancelled, "the pool was cancelled");

/// On a pool's thread, which of its workers this is, counted from 0.
pub fn worker_index() -> Option<usize> {
    current::worker().map(|(_, index)| index)
}

/// How to make a pool.
#[derive(Clone, Default)]
pub struct Options {
    pub(crate) workers: Option<usize>,
    pub(crate) name: String,
    pub(crate) hooks: Hooks,
    pub(crate) stop_timeout: Option<Duration>,
    pub(crate) cancel_on_failure: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many threads, up to [`MOST_WORKERS`]. By default, the cores that the process may use.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = Some(workers);
        self
    }

    /// Its name. Its threads are `NAME-0`, `NAME-1` and so on.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Code to run on each of its threads.
    pub fn hooks(mut self, hooks: impl ThreadHooks) -> Self {
        self.hooks = Some(Arc::new(hooks));
        self
    }

    /// How long dropping it waits for its threads: 1 s by default. Zero only closes it.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.stop_timeout = Some(timeout);
        self
    }

    /// Whether the job's failure cancels it. By default it does not, as it may write a checkpoint.
    pub fn cancel_on_failure(mut self, cancel: bool) -> Self {
        self.cancel_on_failure = cancel;
        self
    }

    /// Starts all the threads. If the system refuses one, the others end before they run a hook.
    pub fn start(self) -> Result<Pool> {
        let count = self.workers.unwrap_or_else(|| cores().min(MOST_WORKERS));
        if !(1..=MOST_WORKERS).contains(&count) {
            let message = format!("workers is {count}; pass a number from 1 to {MOST_WORKERS}");
            return Err(Error::invalid(message));
        }
        let name = Kind::Pool.name_unless(&self.name);
        let shares_a_lock = hooks::shares_a_lock(&self.hooks);
        let workers = Arc::new(Workers::new(
            count,
            name,
            shares_a_lock,
            self.cancel_on_failure,
        ));
        let listing = Arc::new(Listing::new(Kind::Pool, name, workers.clone()));
        launch(&workers, &listing, self.hooks)?;
        Ok(Pool {
            workers,
            listing,
            stop_timeout: self.stop_timeout.unwrap_or(threads::STOP_TIMEOUT),
            origin: Origin::current(),
            born: Instant::now(),
        })
    }
}

fn launch(workers: &Arc<Workers>, listing: &Arc<Listing>, hooks: Hooks) -> Result<()> {
    let all_started = Arc::new(OnceLock::new());
    let mut started = Vec::new();
    let outcome = (0..workers.count).try_for_each(|index| {
        let name = format!("{}-{index}", workers.name);
        let (workers, listing) = (workers.clone(), listing.clone());
        let (all_started, hooks) = (all_started.clone(), hooks.clone());
        let thread = Thread::spawn(&name, move || {
            let _listed_while_a_worker_lives = listing;
            if *all_started.wait() {
                current::become_worker(workers.id(), index);
                hooks::run_with_hooks(hooks, index, |start| {
                    if let Err(failure) = start {
                        if workers.stopped().is_none() {
                            (workers.uncollected).note_failure("pool", &workers.name, &failure);
                        }
                        workers.cancel(&failure);
                    }
                    workers.work();
                });
            }
        });
        thread.map(|thread| started.push(thread))
    });
    workers.threads.get_or_init(|| started);
    workers.note_told_to_stop();
    all_started.get_or_init(|| outcome.is_ok());
    outcome.inspect_err(|_| drop(workers.join(Deadline::Never)))
}

/// A pool of workers. Dropping it closes it, and waits a short time for its threads.
pub struct Pool {
    workers: Arc<Workers>,
    listing: Arc<Listing>,
    stop_timeout: Duration,
    origin: Origin,
    born: Instant,
}

impl Pool {
    /// Starts a pool of `workers` threads, with the other [`Options`] at their defaults.
    pub fn new(workers: usize) -> Result<Self> {
        Options::new().workers(workers).start()
    }

    pub(super) fn workers(&self) -> Result<&Arc<Workers>> {
        self.origin.check().map(|()| &self.workers)
    }

    /// Queues a job, and never blocks. Jobs start in the order of their submission.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Job<T>> {
        self.submit_if_accepted(|| job)
    }

    /// As [`Pool::submit`], for a job that must not exist unless it is accepted. `make` runs under
    /// the pool's lock.
    pub(crate) fn submit_if_accepted<T: Send + 'static, F>(
        &self,
        make: impl FnOnce() -> F,
    ) -> Result<Job<T>>
    where
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        Job::submit(self.workers()?, make)
    }

    /// Refuses new jobs and maps. Submitted jobs and live maps go on, and then the threads end.
    pub fn close(&self) -> Result<()> {
        self.workers().map(|workers| workers.close())
    }

    /// Closes the pool, cancels its maps and drops the jobs that have not started. It only signals.
    pub fn cancel(&self) -> Result<()> {
        self.workers().map(|workers| workers.cancel(&CANCELLED))
    }

    /// Waits until the submitted jobs are done and, if the pool is closed with no live map, its
    /// threads are gone. On one of those it returns at once.
    ///
    /// A stopped map has the stop timeout (1 s if that is zero), counted from its stop. After that
    /// its threads are reported on stderr, and the wait succeeds without them.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let (workers, deadline) = (self.workers()?, Deadline::after(timeout));
        if workers.is_own_thread() {
            return Ok(());
        }
        // Dropping a cancelled job takes a worker, which a blocked map may never give back.
        let has_only_dropped_jobs = || workers.stopped().is_some() && !workers.is_running_a_job();
        let jobs_are_done = workers.finish_jobs(deadline, has_only_dropped_jobs);
        if jobs_are_done && workers.is_ending() && !self.wait_for_ended_maps(deadline)? {
            return Ok(());
        }
        if workers.stopped().is_some() {
            return threads::mark_stuck(workers.join(deadline), deadline);
        }
        if !jobs_are_done {
            let message = format!("jobs are not done yet in pool {:?}", workers.name);
            return Err(Error::new(Status::Timeout, message));
        }
        match workers.has_dismissed_workers() {
            true => threads::still_running(workers.join(deadline)),
            false => Ok(()),
        }
    }

    /// Returns whether the maps have let the workers go. If not, they have had their time.
    fn wait_for_ended_maps(&self, deadline: Deadline) -> Result<bool> {
        let (workers, maps) = (&self.workers, self.workers.maps());
        if maps.is_empty() || workers.has_given_up_on_maps.load(SeqCst) {
            return Ok(maps.is_empty());
        }
        let allowed = match self.stop_timeout {
            Duration::ZERO => threads::STOP_TIMEOUT,
            given => given,
        };
        let last_end = maps.iter().filter_map(|map| map.ended_at()).max();
        let used = last_end.map_or(Duration::ZERO, |end| end.elapsed());
        let limit = Deadline::after(allowed.saturating_sub(used).max(threads::LAST_CHANCE));
        let end = deadline.min(limit);
        let unfinished: Vec<_> = maps.iter().filter_map(|map| map.join(end).err()).collect();
        if unfinished.is_empty() {
            return Ok(workers.has_dismissed_workers());
        }
        if used < allowed && !limit.has_passed() {
            threads::still_running(unfinished.concat())?;
            let message = format!("a map of pool {:?} has not stopped yet", workers.name);
            return Err(Error::new(Status::Timeout, message));
        }
        if !workers.has_given_up_on_maps.swap(true, SeqCst) {
            threads::report(unfinished.concat(), allowed);
        }
        Ok(false)
    }

    /// Its line of the census.
    pub fn stats(&self) -> Result<Stats> {
        self.listing.stats()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.close().is_err() {
            return std::mem::forget((self.workers.clone(), self.listing.clone()));
        }
        let workers = &self.workers;
        // Another worker may be waiting for the very job that drops the pool.
        if workers.is_own_thread() {
            return;
        }
        // A job that nobody has cancelled is not stuck, however long it takes.
        let deadline = Deadline::after(self.stop_timeout);
        let is_at_work = workers.stopped().is_none() && !workers.finish_jobs(deadline, || false);
        if is_at_work || !workers.is_ending() || self.stop_timeout.is_zero() {
            return;
        }
        if !workers.has_jobs() && matches!(self.wait_for_ended_maps(Deadline::Never), Ok(false)) {
            return;
        }
        // A worker that a map has reported as stuck has had its deadline.
        let is_old_news = workers.is_stuck() && !workers.has_jobs();
        let cancelled = workers.stopped().map(|(_, at)| *at);
        let signalled = is_old_news.then_some(self.born).or(cancelled);
        threads::wait_or_report(self.stop_timeout, signalled, |end| workers.join(end));
    }
}
