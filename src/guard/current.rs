//! What any code can ask of the active guard. Without one, these do nothing.

use super::STEPS;
use super::job::{self, Job};
use super::machine::Event;
use super::options::Failure;
use super::preemption::Ruling;
use super::state::State;
use crate::lifeline::Cause;
use crate::os::{process, thread};
use crate::{Deadline, Error, Result, Status, text};

const LABEL_LIMIT: usize = 100;

/// What the trainer should do after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Take another.
    Continue,
    /// Every rank stops at this one.
    Stop,
}

/// The failure that ended the job, as this rank sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The same on every rank.
    pub cause: Cause,
    /// Whether the error was raised on this rank.
    pub is_local: bool,
    /// The status with which this rank should end.
    pub exit_status: i32,
}

/// Counts a step. It fails, with the cause, once any rank has.
#[inline]
pub fn step() -> Result<Step> {
    if STEPS.get().try_step() {
        Ok(Step::Continue)
    } else {
        diverted_step()
    }
}

#[cold]
fn diverted_step() -> Result<Step> {
    let Some(job) = job::active() else {
        return Ok(Step::Continue);
    };
    job.update(|_| {});
    let is_decided = |state: &State| {
        if state.machine.is_failing() {
            state.cause.is_some()
        } else {
            state.preemption.ruling != Ruling::Wait
        }
    };
    let state = job.wait(Deadline::Never, is_decided);
    if state.machine.is_failing() && !is_protected(&state) {
        drop(state);
        return job.notice().map_or(Ok(Step::Continue), Err);
    }
    // Counted under the lock, so that the next round's answer cannot miss it.
    let count = STEPS.get().step();
    let is_due = matches!(state.preemption.ruling, Ruling::StopAt(stop) if count >= stop);
    Ok(if is_due && !state.machine.is_failing() {
        Step::Stop
    } else {
        Step::Continue
    })
}

fn is_protected(state: &State) -> bool {
    let thread = Some(process::thread_id());
    state
        .sections
        .iter()
        .any(|section| section.thread == thread && !section.is_collective)
}

/// Fails, with the cause, if another rank has failed.
pub fn check() -> Result<()> {
    let Some(job) = job::active() else {
        return Ok(());
    };
    let is_news =
        job.outcome().is_some_and(|outcome| !outcome.is_local) && !is_protected(&job.lock());
    if is_news {
        job.notice().map_or(Ok(()), Err)
    } else {
        Ok(())
    }
}

/// Says where this rank is, for the stall report. An empty label clears it.
pub fn set_label(label: &str) {
    if let Some(job) = job::active() {
        job.lock().label = text::cut(label.to_owned(), LABEL_LIMIT);
    }
}

/// Whether a guard is open, or its deadline still runs.
pub fn is_active() -> bool {
    job::active().is_some()
}

/// The active guard's failure, if there is one.
pub fn outcome() -> Option<Outcome> {
    job::active()?.outcome()
}

/// Whether this rank is known to have finished.
pub fn has_finished(rank: u32) -> bool {
    job::active().is_some_and(|job| job.lock().board.own().finished().contains(rank))
}

/// Ends the deadline that a failure armed.
pub fn disarm() {
    if let Some(job) = job::active() {
        job.disarm();
    }
}

/// Arms the deadline, tells the other ranks and prints the error, before the stack is unwound.
pub fn raise(failure: impl Into<Failure>) -> Result<()> {
    let job = job::active().ok_or(NO_GUARD)?;
    job.probe_now();
    job.raise(failure.into());
    Ok(())
}

/// Takes the failure path of every open guard.
pub fn fail(failure: impl Into<Failure>) -> Result<()> {
    job::active()
        .ok_or(NO_GUARD)
        .map(|job| job.fail_all(failure.into()))
}

const NO_GUARD: Error = Error::fixed(Status::Unavailable, "no guard is active");

impl Job {
    /// The settled failure. The wait for it to settle is short.
    pub(super) fn outcome(&self) -> Option<Outcome> {
        let state = self.wait(Deadline::Never, |state| {
            !state.machine.is_failing() || state.cause.is_some()
        });
        let cause = state.cause.clone()?;
        Some(Outcome {
            is_local: cause.was_raised_by(state.rank.rank),
            exit_status: state.exit_status(),
            cause,
        })
    }

    fn notice(&self) -> Option<Error> {
        self.update(|state| {
            // A loader thread that finds out says nothing of the trainer, which may still be stuck.
            state.drive(if thread::is_ours() {
                Event::Tick
            } else {
                Event::Notice
            });
            state.error()
        })
    }

    pub(super) fn disarm(self: &std::sync::Arc<Self>) {
        if self.lock().machine.is_failing() {
            self.end();
        }
    }
}
