//! What the calling thread is to the library: which listed thread, at which work.
//!
//! The record has no thread-local destructor, so it is still there when a worker calls `exit`.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Thread;
use crate::os::fork::Origin;
use crate::{Error, Status};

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
    /// Innermost last: a worker that waits for its own pool runs other work meanwhile.
    work: Vec<Arc<dyn Work>>,
    worker: Option<(PoolId, usize)>,
    has_met_cancellation: bool,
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
    thread.role().begin();
    LOCAL.set(ManuallyDrop::new(Some(Local {
        origin: Origin::current(),
        thread,
        work: Vec::new(),
        worker: None,
        has_met_cancellation: false,
    })));
    body();
    drop(LOCAL.with_borrow_mut(|local| local.take()));
}

pub(crate) fn thread() -> Option<Thread> {
    with(|local| local.thread.clone())
}

pub(crate) fn become_worker(pool: PoolId, index: usize) {
    with(|local| {
        local.worker = Some((pool, index));
        local.thread.role().note_pool(pool);
    });
}

pub(crate) fn worker() -> Option<(PoolId, usize)> {
    with(|local| local.worker).flatten()
}

/// Marks this thread as doing some work, until it is dropped.
pub(crate) struct WorkScope(());

impl WorkScope {
    pub(crate) fn begin(work: Arc<dyn Work>) -> Self {
        with(|local| {
            local.thread.role().note_work(Some(&work));
            local.work.push(work);
            local.has_met_cancellation = false;
        });
        Self(())
    }
}

impl Drop for WorkScope {
    fn drop(&mut self) {
        drop(with(|local| {
            let done = local.work.pop();
            local.thread.role().note_work(local.work.last());
            done
        }));
    }
}

/// Inside a job, a source or a mapped function: whether that work has been cancelled.
///
/// Long-running user code should ask now and then, and return early. Elsewhere it is false.
pub fn cancelled() -> bool {
    with(|local| local.work.last().is_some_and(|work| work.is_cancelled())).unwrap_or(false)
}

/// This thread's work was given a cancellation, so its own failure would be no news.
pub(crate) fn note_cancellation() {
    with(|local| local.has_met_cancellation = true);
}

pub(super) fn has_met_cancellation() -> bool {
    with(|local| local.has_met_cancellation).unwrap_or(false)
}

/// How many of a pool's jobs this thread is inside.
pub(crate) fn jobs_of(pool: PoolId) -> usize {
    let count = |local: &mut Local| local.work.iter().filter(|w| w.is_job_of(pool)).count();
    with(count).unwrap_or(0)
}

/// The work that this thread is inside.
pub(crate) fn work() -> Vec<Arc<dyn Work>> {
    with(|local| local.work.clone()).unwrap_or_default()
}

/// For a thread that has called `exit`, and so will return to none of its work.
pub(super) fn abandon_work() {
    let work = with(|local| std::mem::take(&mut local.work));
    work.iter().flatten().for_each(|work| work.abandon());
}
