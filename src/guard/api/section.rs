//! Protected sections: while one is open, a failure does not end any rank, and SIGTERM waits.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::guard::policy::{Event, Needs, OpenSection};
use crate::guard::runtime::{Runtime, active};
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
    /// With `is_collective`: it needs only the other ranks' background threads, so it does hold the
    /// exit after an error. After a lost rank or a stall it holds nothing.
    pub survives_errors: bool,
    /// It goes on while the thread that opened it does other things, as an asynchronous save does.
    pub is_background: bool,
}

/// An open section. Dropping it ends it, on any thread.
#[must_use = "the section ends when this is dropped"]
pub struct Section {
    runtime: Weak<Runtime>,
    id: u64,
    origin: Origin,
}

/// Opens a section in the active guard, if there is one.
pub fn protect(protection: &Protection) -> Option<Section> {
    active::get().map(|runtime| Section::open(&runtime, protection))
}

/// No section that is open has this id, or a higher one.
pub(super) fn next_id() -> u64 {
    NEXT_ID.load(Relaxed)
}

impl Section {
    pub(super) fn open(runtime: &Arc<Runtime>, protection: &Protection) -> Self {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let thread = (!protection.is_background).then(process::thread_id);
        let needs = match (protection.is_collective, protection.survives_errors) {
            (false, _) => Needs::Nothing,
            (true, true) => Needs::Processes,
            (true, false) => Needs::Trainers,
        };
        runtime.update(|state| {
            let limit = protection.limit.unwrap_or(state.policy().limits().protect);
            state.send(Event::OpenSection(
                id,
                OpenSection {
                    limit,
                    needs,
                    thread,
                },
            ));
        });
        Self {
            runtime: Arc::downgrade(runtime),
            id,
            origin: Origin::current(),
        }
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if !self.origin.is_inherited()
            && let Some(runtime) = self.runtime.upgrade()
        {
            runtime.send(Event::CloseSection(self.id));
        }
    }
}
