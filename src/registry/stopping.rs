//! Stops all that is listed. Cancelling only signals, and each wait has one deadline for all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listing::{Entry, snapshot};
use super::{Kind, Thread, threads};
use crate::{Deadline, Error, Result, Status};

/// Cancels every queue, pool, prefetcher, map and feed. It only signals; objects made later work.
pub fn cancel_all() {
    let reason = Error::fixed(Status::Cancelled, "everything was cancelled");
    for entry in snapshot() {
        entry.object.cancel(&reason);
    }
}

/// For a pool that has lost a worker for good, so that its jobs might never start.
pub(crate) fn cancel_pool(pool: super::current::PoolId, reason: &Error) {
    let is_it = |entry: &Arc<Entry>| Arc::as_ptr(&entry.object).addr() == pool;
    (snapshot().into_iter().filter(is_it)).for_each(|entry| entry.object.cancel(reason));
}

/// Cancels prefetchers, maps, feeds, and the queues and pools that asked for it.
///
/// It only signals, and runs no user code but the sources' interrupts. Their waits return
/// [`Status::Cancelled`] with the message of `reason`. Objects made later work.
pub fn cancel_read_ahead(reason: &Error) {
    let reason = Error::new(Status::Cancelled, reason.message());
    for entry in snapshot() {
        if entry.object.is_read_ahead() {
            entry.object.cancel(&reason);
        }
    }
}

/// Waits until the jobs of every pool that is not cancelled are done, and those that they submit.
///
/// Called from a job, it does not wait for that job.
pub fn wait_for_jobs(timeout: Duration) -> Result<()> {
    let deadline = Deadline::after(timeout);
    let is_busy = |entry: &Arc<Entry>| !entry.object.wait_for_jobs(Deadline::Now);
    let submitted = |pools: &[Arc<Entry>]| -> Vec<_> {
        let counts = pools.iter().map(|pool| (pool.id, pool.stats().produced));
        counts.collect()
    };
    let pools = || {
        let mut pools = snapshot();
        pools.retain(|entry| entry.kind == Kind::Pool);
        pools
    };
    // A job may hand work to a pool that was seen idle, so go round until nothing is new.
    loop {
        let round = pools();
        let before = submitted(&round);
        let is_done = round.iter().all(|pool| pool.object.wait_for_jobs(deadline));
        if is_done
            && submitted(&pools())
                .iter()
                .all(|now| before.binary_search(now).is_ok())
        {
            return Ok(());
        }
        if deadline.has_passed() {
            let busy = pools().into_iter().filter(is_busy);
            let names: Vec<_> = busy.map(|pool| format!("{:?}", pool.name)).collect();
            if names.is_empty() {
                return Ok(());
            }
            let message = format!("jobs are not done yet in pool {}", names.join(", "));
            return Err(Error::new(Status::Timeout, message));
        }
    }
}

/// Waits, under one deadline, until every thread that was told to stop is gone.
///
/// A timeout names the threads that are left, and the census shows them as stuck.
pub fn wait_for_threads(timeout: Duration) -> Result<()> {
    wait_for_some_threads(timeout, |_| true)
}

pub(super) fn wait_for_some_threads(
    timeout: Duration,
    include: impl Fn(&Entry) -> bool,
) -> Result<()> {
    let (start, deadline) = (Instant::now(), Deadline::after(timeout));
    let round = || -> Vec<Thread> {
        let included = snapshot().into_iter().filter(|entry| include(entry));
        let left = included.flat_map(|entry| entry.object.wait_if_stopping(deadline));
        left.collect()
    };
    // The end of a map may be what tells its pool's workers to stop.
    round();
    let mut left = round();
    left.extend(threads::join_finished(deadline));
    threads::mark_stuck(left, deadline).inspect_err(|_| threads::note_expired(start, timeout))
}
