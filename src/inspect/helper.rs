//! Runs the reading on a short-lived thread, so that a dead file system cannot keep the caller.
//!
//! Memory can block too: a library's pages are read from its file. A helper that is overdue is left
//! behind, and later ones skip the step that it is in, so only a few ever pile up.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use super::findings::Findings;
use super::name_from;
use super::snapshot::Gap;
use crate::Deadline;
use crate::os::bare_thread;
use crate::os::fork::PerProcess;
use crate::os::join::Joinable;
use crate::sync::plain::lock;

pub const NAME: &std::ffi::CStr = c"unhang-inspect";
/// With this many left behind, no more files are read.
const MOST_OVERDUE: usize = 4;

#[derive(Clone, PartialEq)]
pub enum Step {
    Python,
    Unwinding,
    File(PathBuf),
}

impl Step {
    pub fn gap(&self, why: &str) -> Gap {
        match self {
            Self::Python => Gap::PythonFrames(format!("reading the interpreter {why}")),
            Self::Unwinding => Gap::NativeFrames(format!("unwinding {why}")),
            Self::File(path) => {
                let path = name_from(path.as_os_str().as_encoded_bytes());
                Gap::Symbols(format!("reading {path} {why}"))
            }
        }
    }
}

pub const TOO_SLOW: &str = "took too long";

/// What a helper shares with its caller. No lock is held across a read.
pub struct Work {
    pub deadline: Deadline,
    findings: Mutex<Findings>,
    step: Mutex<Option<Step>>,
}

fn overdue() -> MutexGuard<'static, Vec<(Joinable, Arc<Work>)>> {
    static OVERDUE: PerProcess<Mutex<Vec<(Joinable, Arc<Work>)>>> = PerProcess::new();
    let mut overdue = lock(OVERDUE.get());
    let is_left = |(thread, work): (Joinable, _)| Some((thread.join(Deadline::Now).err()?, work));
    *overdue = overdue.drain(..).filter_map(is_left).collect();
    overdue
}

impl Work {
    pub fn new(findings: Findings, deadline: Deadline) -> Arc<Self> {
        Arc::new(Self {
            deadline,
            findings: Mutex::new(findings),
            step: Mutex::default(),
        })
    }

    pub fn findings(&self) -> MutexGuard<'_, Findings> {
        lock(&self.findings)
    }

    /// Adds a gap, unless there is one like it.
    pub fn lacks(&self, gap: Gap) {
        let gaps = &mut self.findings().gaps;
        if !gaps.contains(&gap) {
            gaps.push(gap);
        }
    }

    /// Whether to go on with `step`. If not, the findings say why.
    pub fn may(&self, step: &Step) -> bool {
        let is_new = lock(&self.step).replace(step.clone()).as_ref() != Some(step);
        let why = if self.deadline.has_passed() {
            TOO_SLOW
        } else if is_new && is_blocked(step) {
            *lock(&self.step) = None;
            "is left out, as an earlier read has not returned"
        } else {
            return true;
        };
        self.lacks(step.gap(why));
        false
    }

    /// Runs `body` on a helper until the deadline. Returns whether one could be started.
    pub fn run(self: &Arc<Self>, body: impl FnOnce(&Self) + Send + 'static) -> bool {
        let shared = self.clone();
        let helper = bare_thread::spawn(NAME, move || {
            body(&shared);
            *lock(&shared.step) = None;
        });
        let Some(helper) = helper else {
            return false;
        };
        let (left, step) = (helper.join(self.deadline).err(), lock(&self.step).clone());
        match (&left, step) {
            (Some(_), step) => self.lacks(step.unwrap_or(Step::Python).gap(TOO_SLOW)),
            (None, Some(step)) => self.lacks(step.gap("failed")),
            (None, None) => {}
        }
        overdue().extend(left.map(|helper| (helper, self.clone())));
        true
    }
}

fn is_blocked(step: &Step) -> bool {
    let overdue = overdue();
    let is_in_it = |(_, work): &(_, Arc<Work>)| lock(&work.step).as_ref() == Some(step);
    overdue.iter().any(is_in_it) || (overdue.len() >= MOST_OVERDUE && matches!(step, Step::File(_)))
}
