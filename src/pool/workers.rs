//! A pool's workers and the tasks that wait for them. The workers stay until the pool is closed or
//! cancelled, no map needs them and no task is left, so every task is run or cleaned up.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::registry::current::{self, PoolId, Work};
use crate::registry::{Listed, State, Stats, Thread, Uncollected, exit, threads};
use crate::sync::hooks::Blocking;
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Event, Mutex, lock};
use crate::{Deadline, Error, Result, Status, memory, traceback};

const CLOSED: Error = Error::fixed(Status::Closed, "the pool is closed, and takes no new work");

/// How long a worker that waits for its own pool leaves a task to an idle one before it looks again.
const DEFERENCE: Duration = Duration::from_millis(1);

pub(super) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A job, or a map's call for one more worker. It may be run again after its work is gone.
pub(super) trait Task: Work {
    /// The worker may still count as blocking. The task ends that before it runs user code.
    fn run(self: Arc<Self>, blocking: &mut Option<Blocking>);

    /// Signals only.
    fn stop(&self, reason: &Error);

    /// For a map that has no more work for the workers but cleaning up: since when.
    fn ended_at(&self) -> Option<Instant> {
        None
    }

    /// For a map: waits until it has cleaned up, or returns the threads that hold that up.
    fn join(&self, _deadline: Deadline) -> Result<(), Vec<Thread>> {
        Ok(())
    }
}

#[derive(Default)]
struct Backlog {
    tasks: VecDeque<Arc<dyn Task>>,
    /// By address.
    maps: BTreeMap<usize, Arc<dyn Task>>,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Workers {
    pub(super) count: usize,
    pub(super) name: String,
    pub(super) shares_a_lock: bool,
    cancel_on_failure: bool,
    backlog: Mutex<Backlog>,
    /// The cancellation or the failed start hook, and its time. It is set under the backlog's lock.
    stopped: OnceLock<(Error, Instant)>,
    pub(super) threads: OnceLock<Vec<Thread>>,
    /// Copies of what the backlog says, for waiters.
    queued: AtomicUsize,
    may_leave: AtomicBool,
    work: Event,
    submitted: AtomicU64,
    unfinished: AtomicUsize,
    running: AtomicUsize,
    /// Jobs that are themselves waiting for the pool's jobs.
    excused: AtomicUsize,
    jobs_changed: Event,
    /// A start hook's failure.
    pub(super) uncollected: Uncollected,
    pub(super) has_given_up_on_maps: AtomicBool,
}

impl Workers {
    pub(super) fn new(count: usize, name: &str, shares_a_lock: bool, on_failure: bool) -> Self {
        Self {
            count,
            name: name.to_owned(),
            shares_a_lock,
            cancel_on_failure: on_failure,
            ..Self::default()
        }
    }

    pub(super) fn id(&self) -> PoolId {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn is_own_thread(&self) -> bool {
        current::worker().is_some_and(|(pool, _)| pool == self.id())
    }

    pub(super) fn stopped(&self) -> Option<&(Error, Instant)> {
        self.stopped.get()
    }

    pub(super) fn queued(&self) -> usize {
        self.queued.load(SeqCst)
    }

    pub(super) fn has_jobs(&self) -> bool {
        self.unfinished.load(SeqCst) > 0
    }

    /// How long a worker that needs a task done should leave it to an idle worker, if at all. WorkScope
    /// it oneself cannot deadlock, but may overrun a timeout.
    pub(super) fn deference(&self, deadline: Deadline) -> Option<Deadline> {
        let defers = deadline != Deadline::Never && self.work.has_waiters();
        (defers || deadline.has_passed()).then(|| deadline.min(Deadline::after(DEFERENCE)))
    }

    /// Changes the backlog, and tells the workers. `change` runs no user code.
    fn update<T>(&self, change: impl FnOnce(&mut Backlog) -> T) -> T {
        let mut backlog = lock(&self.backlog);
        let before = backlog.tasks.len();
        let value = change(&mut backlog);
        let after = backlog.tasks.len();
        if after != before {
            self.queued.store(after, SeqCst);
        }
        let is_over = (backlog.is_closed || self.stopped().is_some()) && backlog.maps.is_empty();
        let has_just_ended = is_over && !self.may_leave.swap(true, SeqCst);
        drop(backlog);
        if has_just_ended {
            self.note_told_to_stop();
            self.work.notify_all();
        } else if after > before {
            self.work.notify_one();
        }
        value
    }

    pub(super) fn note_told_to_stop(&self) {
        if self.may_leave.load(SeqCst) || self.stopped().is_some() {
            self.all_threads().for_each(Thread::note_told_to_stop);
        }
    }

    fn all_threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.get().into_iter().flatten()
    }

    fn admit(&self, add: impl FnOnce(&mut Backlog) -> Result<()>) -> Result<()> {
        let admitted = self.update(|backlog| match self.stopped() {
            Some((reason, _)) => Err(reason.clone()),
            None if backlog.is_closed => Err(CLOSED),
            None => add(backlog),
        });
        admitted.map_err(|refusal| match refusal.status() {
            Status::Exhausted => refusal,
            _ => self.uncollected.deliver(refusal),
        })
    }

    pub(super) fn add_job(&self, job: impl FnOnce() -> Arc<dyn Task>) -> Result<()> {
        exit::arm();
        self.admit(|backlog| {
            // With room for each map's call for a worker, which cannot be refused.
            let room = backlog.tasks.try_reserve(1 + backlog.maps.len());
            room.map_err(|_| memory::EXHAUSTED)?;
            self.submitted.fetch_add(1, SeqCst);
            self.unfinished.fetch_add(1, SeqCst);
            backlog.tasks.push_back(job());
            Ok(())
        })?;
        self.jobs_changed.notify_all();
        Ok(())
    }

    pub(super) fn note_job_taken(&self) {
        self.running.fetch_add(1, SeqCst);
    }

    pub(super) fn note_job_finished(&self) {
        self.running.fetch_sub(1, SeqCst);
        let left = self.unfinished.fetch_sub(1, SeqCst) - 1;
        if left <= self.excused.load(SeqCst) || self.stopped().is_some() {
            self.jobs_changed.notify_all();
        }
    }

    /// Keeps the workers for a map, until [`Workers::remove_map`].
    pub(super) fn add_map(&self, map: &Arc<impl Task + 'static>) -> Result<()> {
        self.admit(|backlog| {
            backlog.maps.insert(Arc::as_ptr(map).addr(), map.clone());
            Ok(())
        })
    }

    pub(super) fn call_worker(&self, map: Arc<dyn Task>) {
        self.update(|backlog| {
            // A call that was decided on just before the map ended may come after the workers left.
            if !self.may_leave.load(SeqCst) {
                backlog.tasks.push_back(map);
            }
        });
    }

    pub(super) fn remove_map(&self, map: &impl Task) {
        self.update(|backlog| backlog.maps.remove(&std::ptr::from_ref(map).addr()));
    }

    pub(super) fn close(&self) {
        self.update(|backlog| backlog.is_closed = true);
    }

    /// Whether the workers will leave once the jobs are done, with no further call.
    pub(super) fn is_ending(&self) -> bool {
        let is_closed = lock(&self.backlog).is_closed;
        let has_ended = |map: &Arc<dyn Task>| map.ended_at().is_some();
        self.stopped().is_some() || is_closed && self.maps().iter().all(has_ended)
    }

    pub(super) fn maps(&self) -> Vec<Arc<dyn Task>> {
        lock(&self.backlog).maps.values().cloned().collect()
    }

    pub(super) fn has_dismissed_workers(&self) -> bool {
        self.may_leave.load(SeqCst)
    }

    pub(super) fn join(&self, deadline: Deadline) -> Vec<Thread> {
        threads::not_joined(self.all_threads(), deadline)
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.all_threads().any(Thread::is_stuck)
    }

    /// A worker's life.
    pub(super) fn work(&self) {
        let mut blocking = None;
        loop {
            // Read first: no task is added once it is set.
            let may_leave = self.may_leave.load(SeqCst);
            if let Some(task) = self.update(|backlog| backlog.tasks.pop_front()) {
                task.run(&mut blocking);
            } else if may_leave {
                return;
            } else {
                blocking.get_or_insert_with(Blocking::begin);
                let ready = || self.queued() > 0 || self.may_leave.load(SeqCst);
                self.work.wait(Deadline::Never, ready, || None);
            }
        }
    }

    /// Waits until no job is unfinished, or `give_up`. A worker runs queued jobs meanwhile, and does
    /// not wait for those that are waiting here as well.
    pub(super) fn finish_jobs(&self, deadline: Deadline, give_up: impl Fn() -> bool) -> bool {
        let (helps, own) = (self.is_own_thread(), current::jobs_of(self.id()));
        let excused = || self.excused.load(SeqCst) * usize::from(own > 0);
        let is_done = || give_up() || self.unfinished.load(SeqCst) <= excused();
        let can_help = || helps && self.unfinished.load(SeqCst) > self.running.load(SeqCst);
        loop {
            self.excused.fetch_add(own, SeqCst);
            self.jobs_changed.notify_all();
            self.jobs_changed
                .sleep(deadline, || is_done() || can_help());
            let is_done = is_done();
            self.excused.fetch_sub(own, SeqCst);
            if is_done || deadline.has_passed() {
                return is_done;
            }
            let job = self.update(|backlog| {
                let is_job = |task: &Arc<dyn Task>| helps && task.is_job_of(self.id());
                backlog.tasks.remove(backlog.tasks.iter().position(is_job)?)
            });
            job.into_iter().for_each(|job| job.run(&mut None));
        }
    }
}

impl Listed for Workers {
    fn describe(&self, stats: &mut Stats) {
        stats.state = match self.stopped() {
            _ if self.is_stuck() => State::Stuck,
            Some((reason, _)) if reason.status() == Status::Failed => State::Failed,
            Some(_) => State::Cancelled,
            None if lock(&self.backlog).is_closed => State::Closed,
            None => State::Running,
        };
        stats.capacity = self.count as u64;
        stats.queued = self.unfinished.load(SeqCst) as u64;
        stats.produced = self.submitted.load(SeqCst);
        stats.consumed = stats.produced - stats.queued;
        stats.consumer_wait = self.work.waited();
        stats.threads = self.all_threads().filter(|own| own.is_running()).count() as u64;
    }

    fn cancel(&self, reason: &Error) {
        let (maps, queued) = self.update(|backlog| {
            self.stopped
                .get_or_init(|| (reason.clone(), Instant::now()));
            (backlog.maps.clone(), backlog.tasks.len())
        });
        self.note_told_to_stop();
        self.jobs_changed.notify_all();
        let Some((first_reason, _)) = self.stopped() else {
            return;
        };
        maps.values().for_each(|map| map.stop(first_reason));
        // There may be no memory for a copy. No job joins a stopped pool, and the others only move
        // forward, so going from the back misses none that is still queued.
        for place in (0..queued).rev() {
            let task = lock(&self.backlog).tasks.get(place).cloned();
            task.inspect(|task| task.stop(first_reason));
        }
    }

    fn is_read_ahead(&self) -> bool {
        self.cancel_on_failure
    }

    fn wait_for_jobs(&self, deadline: Deadline) -> bool {
        // A job that was running when a start hook failed has not been asked to stop by anyone.
        let is_cancelled = |(reason, _): &(Error, _)| reason.status() == Status::Cancelled;
        self.finish_jobs(deadline, || self.stopped().is_some_and(is_cancelled))
    }

    fn make_way_for_jobs(&self, reason: &Error) {
        if self.has_jobs() {
            self.maps().iter().for_each(|map| map.stop(reason));
        }
    }

    fn is_running_a_job(&self) -> bool {
        self.running.load(SeqCst) > 0
    }

    fn busy_threads_in_words(&self) -> String {
        traceback::of_jobs(&Vec::from_iter(self.all_threads().map(Thread::kernel_id)))
    }
}
