//! Runs the reading on a short-lived thread, so that a dead file system cannot keep the caller.
//!
//! Memory can block too: a library's pages are read from its file. A helper that is overdue is left
//! behind, and later ones skip the step that it is in, so only a few ever pile up.

use std::mem::discriminant;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use super::bounds::name_from;
use super::findings::Findings;
use super::snapshot::Gap;
use crate::Deadline;
use crate::os::bare_thread;
use crate::os::fork::PerProcess;
use crate::os::join::Joinable;
use crate::sync::plain::lock;

pub const NAME: &std::ffi::CStr = c"unhang-inspect";
/// How many helpers one kind of step may leave behind.
const MOST_OVERDUE: usize = 4;

#[derive(Clone, PartialEq)]
pub enum Step {
    Threads,
    Unwinding,
    File(PathBuf),
}

impl Step {
    pub fn gap(&self, why: &str) -> Gap {
        match self {
            Self::Threads => Gap::Threads(format!("reading the threads {why}")),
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

type Helpers = Vec<(Joinable, Arc<Work>)>;

fn overdue() -> MutexGuard<'static, Helpers> {
    static OVERDUE: PerProcess<Mutex<Helpers>> = PerProcess::new();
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
        *lock(&self.step) = Some(step.clone());
        let why = if self.deadline.has_passed() {
            TOO_SLOW
        } else if is_blocked(step) {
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
        *lock(&self.step) = Some(Step::Threads);
        let helper = bare_thread::spawn(NAME, move || {
            body(&shared);
            *lock(&shared.step) = None;
        });
        let Some(helper) = helper else {
            return false;
        };
        let (left, step) = (helper.join(self.deadline).err(), lock(&self.step).clone());
        if let Some(step) = step {
            self.lacks(step.gap(if left.is_some() { TOO_SLOW } else { "failed" }));
        }
        overdue().extend(left.map(|helper| (helper, self.clone())));
        true
    }
}

/// A file is given up after one helper. The other steps get several, as one may just be slow.
fn is_blocked(step: &Step) -> bool {
    let overdue = overdue();
    let steps = overdue
        .iter()
        .filter_map(|(_, work)| lock(&work.step).clone());
    let alike: Vec<_> = steps
        .filter(|it| discriminant(it) == discriminant(step))
        .collect();
    alike.len() >= MOST_OVERDUE || matches!(step, Step::File(_)) && alike.contains(step)
}
