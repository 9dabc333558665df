//! The census. An object is in it for as long as its [`Listing`] lives.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::role::Role;
use super::{Kind, Stats, Thread};
use crate::os::fork::{Origin, PerProcess};
use crate::sync::plain;
use crate::{Deadline, Error, Result};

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

    /// Where its threads are that have work, on lines that each start with a line break.
    fn busy_threads_in_words(&self) -> String {
        String::new()
    }

    /// The addresses of a part that is allocated apart, and that threads sleep on.
    fn part(&self) -> Option<Range<usize>> {
        None
    }

    /// For a thread: what it is doing.
    fn role(&self) -> Option<&Role> {
        None
    }
}

pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) kind: Kind,
    pub(super) name: String,
    born: Instant,
    pub(super) object: Arc<dyn Listed>,
}

impl Entry {
    pub(super) fn stats(&self) -> Stats {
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

pub(super) fn snapshot() -> Vec<Arc<Entry>> {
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
