//! Failures that nobody has asked for yet. Each is printed once: when nobody can ask any more, or
//! at the process's exit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::{current, exit};
use crate::os::fork::PerProcess;
use crate::os::{at_exit, output};
use crate::sync::{clean_up, plain};
use crate::{Error, Status, memory};

const NOTHING: u64 = 0;
const SETTLED: u64 = u64::MAX;

#[derive(Default)]
struct Reports {
    by_id: BTreeMap<u64, String>,
    is_armed: bool,
}

fn reports() -> MutexGuard<'static, Reports> {
    static REPORTS: PerProcess<Mutex<Reports>> = PerProcess::new();
    plain::lock(REPORTS.get())
}

/// One object's first failure. Dropping it prints that, unless it has been collected.
///
/// It holds the report's id. Relaxed is enough, as the reports' lock orders all else.
#[derive(Default)]
pub(crate) struct Uncollected(AtomicU64);

impl Uncollected {
    /// Keeps `report`, unless this object has had a failure before, or one has been collected.
    pub(crate) fn note(&self, report: String) {
        // Never reset, so a forked child cannot take an inherited id for one of its own.
        static NEXT_ID: AtomicU64 = AtomicU64::new(NOTHING + 1);
        let (mut reports, id) = (reports(), NEXT_ID.fetch_add(1, Relaxed));
        if (self.0.compare_exchange(NOTHING, id, Relaxed, Relaxed)).is_ok() {
            reports.by_id.insert(id, report);
            reports.is_armed = reports.is_armed || at_exit::register(print_at_exit);
        }
    }

    /// As [`Uncollected::note`], but not for a failure that only passes a cancellation on.
    pub(crate) fn note_failure(&self, kind: &str, name: &str, failure: &Error) {
        // An allocation that is refused would abort the process.
        if !current::has_met_cancellation() && memory::check_headroom().is_ok() {
            self.note(format!(
                "{kind} {name:?} failed, and nobody collected the error: {failure}"
            ));
        }
    }

    /// Somebody has been given the failure, perhaps before it was noted.
    pub(crate) fn collect(&self) {
        self.settle();
    }

    /// `error`, for a call to return. If it is a failure, that has now been collected.
    pub(crate) fn deliver(&self, error: Error) -> Error {
        if matches!(error.status(), Status::Failed | Status::Exhausted) {
            self.collect();
        }
        exit::deliver(error)
    }

    /// Nobody can ask for it any more.
    pub(crate) fn print(&self) {
        if self.0.load(Relaxed) != NOTHING
            && let Some(report) = self.settle()
        {
            output::warn(&report);
        }
    }

    fn settle(&self) -> Option<String> {
        match self.0.swap(SETTLED, Relaxed) {
            NOTHING | SETTLED => None,
            id => reports().by_id.remove(&id),
        }
    }
}

impl Drop for Uncollected {
    fn drop(&mut self) {
        self.print();
    }
}

extern "C" fn print_at_exit() {
    reports().is_armed = false;
    clean_up(print_uncollected);
}

/// For a process that is about to end. It gives up within a second if stderr is full.
pub(crate) fn print_uncollected() {
    let all: Vec<_> = std::mem::take(&mut reports().by_id).into_values().collect();
    if !all.is_empty() {
        output::warn(&all.join("\nunhang: "));
    }
}
