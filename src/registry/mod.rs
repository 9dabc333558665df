//! Lists everything that is alive, and stops it: signal all, then wait under one deadline.
//!
//! ```
//! use unhang::{Status, queue, registry};
//!
//! let (producer, consumer) = queue::Options::new().name("batches").open::<u32>()?;
//! assert_eq!(registry::census()[0].name, "batches");
//!
//! registry::cancel_all();
//! assert_eq!(consumer.get().unwrap_err().status(), Status::Cancelled);
//!
//! drop((producer, consumer));
//! assert!(registry::census().is_empty());
//! # Ok::<(), unhang::Error>(())
//! ```

pub(crate) mod current;
pub(crate) mod exit;
mod stats;
pub(crate) mod threads;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub use current::{ThreadHooks, cancelled};
pub use exit::finish_jobs;
pub(crate) use stats::nanoseconds;
pub use stats::{Kind, State, Stats, to_json};
pub(crate) use threads::Thread;

use crate::os::fork::{Origin, PerProcess};
use crate::sync::plain;
use crate::{Deadline, Error, Result, Status};

/// The part of an object that the registry sees. Every method is called with no lock held.
///
/// A census may be the last to drop it, on any thread, so once its [`Listing`] is gone it holds
/// nothing of the user's.
pub(crate) trait Listed: Send + Sync {
    /// Fills in the state and the counts.
    fn describe(&self, stats: &mut Stats);

    /// Signals only: it never blocks and releases nothing. Waits then return `reason`.
    fn cancel(&self, _reason: &Error) {}

    /// Whether a failure of the job, or the process's exit, cancels it.
    fn is_read_ahead(&self) -> bool {
        false
    }

    /// If it was told to stop, waits for that. Returns the threads that are still at its work.
    fn wait_if_stopping(&self, _deadline: Deadline) -> Vec<Thread> {
        Vec::new()
    }

    /// Waits for the jobs that it must finish. Returns whether they are done.
    fn wait_for_jobs(&self, _deadline: Deadline) -> bool {
        true
    }

    /// Cancels whatever holds the threads that its jobs are waiting for. It only signals.
    fn make_way_for_jobs(&self, _reason: &Error) {}

    /// Whether one of its jobs is on a thread now.
    fn is_running_a_job(&self) -> bool {
        false
    }
}

struct Entry {
    id: u64,
    kind: Kind,
    name: String,
    born: Instant,
    object: Arc<dyn Listed>,
}

impl Entry {
    fn stats(&self) -> Stats {
        let mut stats = Stats::new(self.id, self.kind, self.name.clone(), self.born.elapsed());
        self.object.describe(&mut stats);
        stats
    }
}

type Entries = BTreeMap<u64, Arc<Entry>>;

fn entries() -> MutexGuard<'static, Entries> {
    static ENTRIES: PerProcess<Mutex<Entries>> = PerProcess::new();
    plain::lock(ENTRIES.get())
}

fn snapshot() -> Vec<Arc<Entry>> {
    entries().values().cloned().collect()
}

/// An object's place in the census, which it leaves when this is dropped.
pub(crate) struct Listing {
    entry: Arc<Entry>,
    origin: Origin,
}

impl Listing {
    /// Lists `object`. With an empty name it goes by its kind's.
    pub(crate) fn new(kind: Kind, name: &str, object: Arc<dyn Listed>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let entry = Arc::new(Entry {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            kind,
            name: kind.name_unless(name).to_owned(),
            born: Instant::now(),
            object,
        });
        entries().insert(entry.id, entry.clone());
        Self {
            entry,
            origin: Origin::current(),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.entry.name
    }

    pub(crate) fn stats(&self) -> Result<Stats> {
        self.origin.check().map(|()| self.entry.stats())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            entries().remove(&self.entry.id);
        }
    }
}

/// Everything that is alive, oldest first. The guard and its threads are not listed.
pub fn census() -> Vec<Stats> {
    snapshot().iter().map(|entry| entry.stats()).collect()
}

/// Cancels every queue, pool, prefetcher, map and feed. It only signals; objects made later work.
pub fn cancel_all() {
    let reason = Error::fixed(Status::Cancelled, "everything was cancelled");
    for entry in snapshot() {
        entry.object.cancel(&reason);
    }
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
        if is_done && submitted(&pools()).iter().all(|now| before.contains(now)) {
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

fn wait_for_some_threads(timeout: Duration, include: impl Fn(&Entry) -> bool) -> Result<()> {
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
    threads::verdict(left, deadline).inspect_err(|_| threads::note_expired(start, timeout))
}
