//! Protected sections: while one is open, a failure does not end any rank, and SIGTERM waits.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::job::{self, Job};
use super::member::OpenSection;
use crate::os::fork::Origin;
use crate::os::process;

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// How a section protects.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Protection {
    /// How long after a failure it holds the exit, in place of the guard's limit.
    pub limit: Option<Duration>,
    /// It needs every rank, so it holds nothing once one has failed.
    pub is_collective: bool,
    /// It goes on while the thread that opened it does other things, as an asynchronous save does.
    pub is_background: bool,
}

/// An open section. Dropping it ends it, on any thread.
#[must_use = "the section ends when this is dropped"]
pub struct Section {
    job: Weak<Job>,
    id: u64,
    origin: Origin,
}

/// Opens a section in the active guard, if there is one.
pub fn protect(protection: &Protection) -> Option<Section> {
    job::active().map(|job| Section::open(&job, protection))
}

impl Section {
    pub(super) fn open(job: &Arc<Job>, protection: &Protection) -> Self {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let thread = (!protection.is_background).then(process::thread_id);
        job.update(|state| {
            let limit = protection.limit.unwrap_or(state.limits.protect);
            state.sections.push(OpenSection {
                id,
                opened: Instant::now(),
                limit,
                is_collective: protection.is_collective,
                thread,
            });
        });
        Self {
            job: Arc::downgrade(job),
            id,
            origin: Origin::current(),
        }
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if !self.origin.is_inherited()
            && let Some(job) = self.job.upgrade()
        {
            job.update(|state| state.sections.retain(|section| section.id != self.id));
        }
    }
}
