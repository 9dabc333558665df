//! What any code can ask of the active guard. Without one, these do nothing.

use std::sync::Arc;

use super::leaving;
use crate::guard::config::{Failure, Limits, Options, is_disabled};
use crate::guard::policy::{Event, Outcome, Ruling};
use crate::guard::runtime::{Runtime, STEPS, State, active};
use crate::os::{process, thread, thread_sanitizer};
use crate::{Deadline, Error, Result, Status, text};

const LABEL_LIMIT: usize = 100;
const NO_GUARD: Error = Error::fixed(Status::Unavailable, "no guard is active");

/// What the trainer should do after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Take another.
    Continue,
    /// Every rank stops at this one.
    Stop,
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
    let _stay = thread_sanitizer::inside();
    let Some(runtime) = active::get() else {
        return Ok(Step::Continue);
    };
    runtime.send(Event::Tick);
    // A section has no use for the cause, and its step need not wait for that.
    let is_protected = runtime.read().policy().protects(process::thread_id());
    let state = runtime.wait(Deadline::Never, |state| match state.policy().is_failing() {
        true => is_protected || state.policy().outcome().is_some(),
        false => state.policy().ruling() != Ruling::Wait,
    });
    let is_failing = state.policy().is_failing();
    if is_failing && !is_protected {
        drop(state);
        return notice(&runtime).map(|()| Step::Continue);
    }
    // Counted under the lock, so that the next round's answer cannot miss it.
    let count = STEPS.get().step();
    match state.policy().ruling() {
        Ruling::StopAt(stop) if count >= stop && !is_failing => Ok(Step::Stop),
        _ => Ok(Step::Continue),
    }
}

/// Fails, with the cause, if another rank is known to have failed. It never waits.
pub fn check() -> Result<()> {
    let is_news = |state: &State| {
        let policy = state.policy();
        policy.outcome().is_some_and(|outcome| !outcome.is_local)
            && !policy.protects(process::thread_id())
    };
    let runtime = active::get().filter(|runtime| is_news(&runtime.read()));
    runtime.map_or(Ok(()), |runtime| notice(&runtime))
}

fn notice(runtime: &Runtime) -> Result<()> {
    // A loader thread that finds out says nothing of the trainer, which may still be stuck.
    if !thread::is_ours() {
        runtime.send(Event::Notice);
    }
    let outcome = runtime.read().policy().outcome();
    outcome.map(leaving::error_of).map_or(Ok(()), Err)
}

/// Says where this rank is, for the stall report. An empty label clears it.
pub fn set_label(label: &str) {
    active::get().inspect(|runtime| runtime.set_label(text::cut(label.to_owned(), LABEL_LIMIT)));
}

/// Whether a guard is open, or its deadline still runs.
pub fn is_active() -> bool {
    active::get().is_some()
}

/// The active guard's failure, if there is one.
pub fn outcome() -> Option<Outcome> {
    active::get()?.outcome()
}

/// Whether this rank is known to have finished.
pub fn has_finished(rank: u32) -> bool {
    active::get().is_some_and(|runtime| runtime.read().policy().replica().finished().contains(rank))
}

/// The longest limit among the open sections that need no other rank, leaving out this thread's.
pub fn longest_section_beside(thread: Option<i64>) -> Option<std::time::Duration> {
    active::get()?
        .read()
        .policy()
        .longest_section_beside(thread)
}

pub fn failing_since() -> Option<std::time::Instant> {
    active::get()?.read().policy().failing_since()
}

/// Whether the job has failed, and another rank still holds the exit.
pub fn is_held_by_another_rank() -> bool {
    active::get().is_some_and(|runtime| runtime.read().policy().is_held_by_another_rank())
}

/// Whether this rank has finished, every rank has joined, and one of them is still at work.
pub fn is_ahead_of_others() -> bool {
    active::get().is_some_and(|runtime| {
        let state = runtime.read();
        let (replica, rank) = (state.policy().replica(), state.policy().rank().rank);
        let at_work = replica.joined().without(replica.finished());
        replica.finished().contains(rank)
            && matches!(state.lifeline_outcome(), Some(Ok(())))
            && !at_work.without(replica.gone()).is_empty()
    })
}

/// Tells the job that this rank makes no more collectives on this group, or on any that it has.
pub fn leave_group(name: Option<String>) {
    if let Some(runtime) = active::get()
        && let Some(sample) = leaving::probe(&runtime, true)
    {
        runtime.send(Event::LeaveGroups(sample, name));
    }
}

/// Has the guard look at once for signal handlers that the program has installed.
pub fn watch_signals() {
    active::get().inspect(|runtime| runtime.read().watch_signals());
}

/// How long a worker's crash waits to be explained. A guard, if it has one, sees to that itself.
pub fn last_words_in_a_worker() -> std::time::Duration {
    let limits = Limits::from_variables(&Options::default()).unwrap_or_default();
    let is_wanted = !is_active() && is_disabled().is_ok_and(|is| !is);
    limits.last_words * u32::from(is_wanted)
}

/// Ends the deadline that a failure armed.
pub fn disarm() {
    active::get().inspect(disarm_runtime);
}

pub(super) fn disarm_runtime(runtime: &Arc<Runtime>) {
    if runtime.read().policy().is_failing() {
        active::end(runtime);
    }
}

/// Arms the deadline, tells the other ranks and prints the error, before the stack is unwound.
pub fn raise(failure: impl Into<Failure>) -> Result<()> {
    let runtime = active::get().ok_or(NO_GUARD)?;
    leaving::raise(&runtime, failure.into());
    Ok(())
}

/// Takes the failure path of every open guard.
pub fn fail(failure: impl Into<Failure>) -> Result<()> {
    let runtime = active::get().ok_or(NO_GUARD)?;
    leaving::raise(&runtime, failure.into());
    leaving::unwind_all(&runtime);
    Ok(())
}
