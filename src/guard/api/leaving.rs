//! The two ways out of a guard, on the trainer's own thread: success and failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::section::{self, Protection, Section};
use crate::guard::config::{Failure, HookKind, Sample};
use crate::guard::policy::{Event, Outcome};
use crate::guard::report::cause;
use crate::guard::runtime::{Member, Runtime, State, TASK_PATIENCE, active};
use crate::os::{process, thread};
use crate::status::workers;
use crate::{Deadline, Error, Result};

const BRIEFLY: Duration = Duration::from_millis(100);

/// The job's failure as an error, from which a binding can get the cause again.
pub fn error_of(outcome: Outcome) -> Error {
    Error::failed_with(outcome.cause.summary(), outcome)
}

/// The success path. It gives the error if the job turns out to have failed.
pub fn finish(runtime: &Arc<Runtime>, member: &Arc<Member>) -> Result<()> {
    let is_last = |state: &State| state.members().iter().all(|member| member.has_left());
    let mut sample = None;
    if is_last(&runtime.read()) {
        leave_own_sections(runtime);
        wait_for_sections(runtime, 0);
        sample = probe(runtime, true);
    } else if member.has(HookKind::Clean) {
        wait_for_sections(runtime, member.first_section());
    }
    let may_clean = runtime.update(|state| {
        if is_last(state) {
            sample
                .into_iter()
                .for_each(|sample| state.send(Event::LeaveGroups(sample, None)));
            state.send(Event::Finish);
        }
        !state.policy().is_failing()
    });
    let mut first_error = None;
    if may_clean {
        member.take(HookKind::Abort);
        let report = |error: &Error, is_first| {
            // A job that has ended meanwhile can fail no more, but the one after it can.
            let runtime = active::get().unwrap_or_else(|| Arc::clone(runtime));
            match is_first {
                true => raise(&runtime, format!("clean failed: {error}").into()),
                false => runtime.say(&format!("also, clean failed: {error}")),
            }
        };
        first_error = member.run(HookKind::Clean, report).err();
    }
    if part_with(runtime, member) {
        return first_error.map_or(Ok(()), Err);
    }
    unwind(runtime, member);
    match (runtime.outcome(), first_error) {
        (Some(outcome), Some(error)) if outcome.is_local => Err(error),
        (Some(outcome), _) => Err(error_of(outcome)),
        (None, error) => Err(error.unwrap_or_else(|| Error::failed("the job has failed"))),
    }
}

/// Takes a guard out of the job, which ends with its last one. False if the job is failing.
pub fn part_with(runtime: &Arc<Runtime>, member: &Arc<Member>) -> bool {
    let is_last = runtime.update(|state| {
        if state.policy().is_running()
            && state
                .members()
                .iter()
                .all(|other| Arc::ptr_eq(other, member))
        {
            state.send(Event::Finish);
        }
        if state.policy().is_failing() {
            return None;
        }
        if !state.policy().is_over() {
            state.remove(member);
        }
        Some(state.members().is_empty())
    });
    if is_last == Some(true) {
        active::end(runtime);
    }
    is_last.is_some()
}

/// The start of the failure path: arms the deadline, tells the other ranks, prints the error.
pub fn raise(runtime: &Runtime, failure: Failure) {
    if failure.is_undescribed {
        return runtime.send(Event::Raise(failure));
    }
    let sample = probe(runtime, cause::is_from_engine(&failure));
    let ended = workers::behind(&failure.message);
    runtime.update(|state| {
        sample
            .into_iter()
            .for_each(|sample| state.send(Event::Sampled(sample, Instant::now())));
        state.explain_workers(ended);
        state.send(Event::Raise(failure));
    });
    runtime.wait_until_printed(TASK_PATIENCE);
    // Unwinding would free what that save reads.
    if !thread::is_ours() {
        runtime.wait(Deadline::Never, |state| {
            !state.saves_for_trainer() || !state.policy().must_stay()
        });
    }
}

/// The rest of it: saves, waits until no rank holds the exit, and aborts.
pub fn unwind(runtime: &Arc<Runtime>, member: &Member) {
    let run = |member: &Member, kind, name| {
        let _ = member.run(kind, |why, _| runtime.say(&format!("{name} failed: {why}")));
    };
    runtime.send(Event::Unwind);
    leave_own_sections(runtime);
    // The error ends the whole job, so every guard's save comes before any guard's abort.
    let members = runtime.read().members().to_vec();
    for saver in members
        .iter()
        .rev()
        .filter(|saver| saver.has(HookKind::OnFailure))
    {
        let _section = Section::open(runtime, &Protection::default());
        run(saver, HookKind::OnFailure, "on_failure");
    }
    runtime.send(Event::Unwound);
    runtime.wait(Deadline::Never, |state| !state.policy().must_stay());
    runtime.wait_until_cancelled(BRIEFLY);
    if runtime.read().policy().may_abort() {
        run(member, HookKind::Abort, "abort");
    }
    runtime.wait_until_printed(BRIEFLY);
    runtime.wait_until_filed(TASK_PATIENCE);
}

/// Takes every open guard along the rest of the failure path, the innermost first.
pub fn unwind_all(runtime: &Arc<Runtime>) {
    let members = runtime.read().members().to_vec();
    for member in members.iter().rev().filter(|member| member.leave()) {
        unwind(runtime, member);
    }
    leave_own_sections(runtime);
    runtime.send(Event::Notice);
    // Another thread may be on this path too, and about to save.
    let will_save =
        |member: &Arc<Member>| member.has(HookKind::OnFailure) && !member.was_left_by_this_thread();
    runtime.wait(Deadline::Never, |state| {
        let is_saving = state.policy().is_unwinding() && state.members().iter().any(will_save);
        !state.policy().must_stay() && !is_saving
    });
}

/// Looks at the engine from this thread, unless it is being torn down or no rank would hear of it.
pub fn probe(runtime: &Runtime, wants_groups: bool) -> Option<Sample> {
    let state = runtime.read();
    let is_of_use = state.has_lifeline()
        && (state.policy().is_running() || state.policy().awaits_description());
    let sampler = state.sampler().filter(|_| is_of_use);
    drop(state);
    sampler.map(|sampler| sampler(wants_groups))
}

pub fn leave_own_sections(runtime: &Runtime) {
    runtime.send(Event::LeaveSections(process::thread_id()));
}

/// A save that is still in flight must end before the group that it uses.
pub fn wait_for_sections(runtime: &Runtime, first: u64) {
    // Not those that open later, or a thread that saves again and again could keep us for ever.
    let (thread, ids) = (process::thread_id(), first..section::next_id());
    let is_over = |state: &State| {
        let policy = state.policy();
        policy.is_over()
            || policy.is_failing()
            || !policy.has_sections_of_others(thread, ids.clone())
    };
    let patience = Deadline::after(runtime.read().policy().limits().protect);
    if !is_over(&runtime.wait(patience, is_over)) {
        let rank = runtime.read().policy().rank().rank;
        runtime.say(&format!(
            "rank {rank} has finished, and still waits for a protected section to end"
        ));
        runtime.wait(Deadline::Never, is_over);
    }
}
