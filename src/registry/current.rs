//! What the calling thread is to the library: which listed thread, with which hooks, at which work.
//!
//! The record has no thread-local destructor, so it is still there when a worker calls `exit`.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Thread;
use crate::os::fork::Origin;
use crate::sync::{clean_up, contain};
use crate::{Error, Result, Status};

/// Code that runs on each thread of a pool or a prefetcher, around its work.
pub trait ThreadHooks: Send + Sync + 'static {
    /// Runs first. A failure breaks the pool or the prefetcher, and later results carry it.
    fn start(&self, _worker_index: usize) -> Result<()> {
        Ok(())
    }

    /// Runs last, if `start` succeeded.
    fn stop(&self, _worker_index: usize) {}

    /// Runs before the thread waits in the library, also from inside a callback.
    fn before_wait(&self) {}

    /// Runs after each `before_wait`, before any other user code on this thread.
    fn after_wait(&self) {}

    /// Whether `before_wait` lets go of a lock that the consumer needs too, as Python's GIL is. The
    /// threads then take turns in runs of items, so that the lock seldom changes hands.
    fn shares_a_lock(&self) -> bool {
        false
    }
}

pub(crate) type Hooks = Option<Arc<dyn ThreadHooks>>;

pub(crate) fn shares_a_lock(hooks: &Hooks) -> bool {
    hooks.as_ref().is_some_and(|hooks| hooks.shares_a_lock())
}

/// What waiters get for work that was abandoned.
pub(crate) const ABANDONED: Error = Error::fixed(Status::Cancelled, "its callback has called exit");

/// Something that a thread runs user code for.
pub(crate) trait Work: Send + Sync {
    fn is_cancelled(&self) -> bool;

    /// Its user code has called `exit`, and will not return.
    fn abandon(&self) {}

    /// Whether it is a submitted job of this pool.
    fn is_job_of(&self, _pool: PoolId) -> bool {
        false
    }
}

pub(crate) type PoolId = usize;

struct Local {
    origin: Origin,
    thread: Thread,
    hooks: Hooks,
    is_resting: bool,
    /// Innermost last: a worker that waits for its own pool runs other work meanwhile.
    work: Vec<Arc<dyn Work>>,
    worker: Option<(PoolId, usize)>,
}

thread_local! {
    static LOCAL: RefCell<ManuallyDrop<Option<Local>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

/// `body` runs no user code. A forked child is no library thread, whichever thread forked.
fn with<T>(body: impl FnOnce(&mut Local) -> T) -> Option<T> {
    LOCAL.with_borrow_mut(|local| {
        let local = local.as_mut().filter(|local| !local.origin.is_inherited());
        local.map(body)
    })
}

pub(super) fn run_as(thread: Thread, body: impl FnOnce()) {
    LOCAL.set(ManuallyDrop::new(Some(Local {
        origin: Origin::current(),
        thread,
        hooks: None,
        is_resting: false,
        work: Vec::new(),
        worker: None,
    })));
    body();
    drop(LOCAL.with_borrow_mut(|local| local.take()));
}

pub(crate) fn thread() -> Option<Thread> {
    with(|local| local.thread.clone())
}

pub(crate) fn become_worker(pool: PoolId, index: usize) {
    with(|local| local.worker = Some((pool, index)));
}

pub(crate) fn worker() -> Option<(PoolId, usize)> {
    with(|local| local.worker).flatten()
}

/// Runs `body` between the start and stop hooks, and tells it whether the start succeeded.
pub(crate) fn run_with_hooks(hooks: Hooks, index: usize, body: impl FnOnce(Result<()>)) {
    let Some(hooks) = hooks else {
        return body(Ok(()));
    };
    if let Err(failure) = contain(|| hooks.start(index)) {
        return body(Err(failure));
    }
    with(|local| local.hooks = Some(hooks.clone()));
    body(Ok(()));
    with(|local| local.hooks = None);
    clean_up(|| hooks.stop(index));
}

/// Marks this thread as doing some work, until it is dropped.
pub(crate) struct Doing(());

impl Doing {
    pub(crate) fn begin(work: Arc<dyn Work>) -> Self {
        with(|local| local.work.push(work));
        Self(())
    }
}

impl Drop for Doing {
    fn drop(&mut self) {
        drop(with(|local| local.work.pop()));
    }
}

/// Inside a job, a source or a mapped function: whether that work has been cancelled.
///
/// Long-running user code should ask now and then, and return early. Elsewhere it is false.
pub fn cancelled() -> bool {
    with(|local| local.work.last().is_some_and(|work| work.is_cancelled())).unwrap_or(false)
}

/// How many of a pool's jobs this thread is inside.
pub(crate) fn jobs_of(pool: PoolId) -> usize {
    let count = |local: &mut Local| local.work.iter().filter(|w| w.is_job_of(pool)).count();
    with(count).unwrap_or(0)
}

/// For a thread that has called `exit`, and so will return to none of its work.
pub(super) fn abandon_work() {
    let work = with(|local| std::mem::take(&mut local.work));
    work.iter().flatten().for_each(|work| work.abandon());
}

/// The time between `before_wait` and `after_wait`. An inner one does nothing.
pub(crate) struct Rest(Hooks);

impl Rest {
    pub(crate) fn begin() -> Self {
        let hooks = with(|local| {
            let hooks = local.hooks.as_ref().filter(|_| !local.is_resting)?;
            local.is_resting = true;
            Some(hooks.clone())
        });
        let hooks = hooks.flatten();
        if let Some(hooks) = &hooks {
            clean_up(|| hooks.before_wait());
        }
        Self(hooks)
    }
}

impl Drop for Rest {
    fn drop(&mut self) {
        if let Some(hooks) = &self.0 {
            clean_up(|| hooks.after_wait());
            with(|local| local.is_resting = false);
        }
    }
}

/// A number that no other running thread has, the library's or not.
pub(crate) fn token() -> usize {
    LOCAL.with(|local| std::ptr::from_ref(local).addr())
}
