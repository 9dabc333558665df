//! The two ways out of a guard, on the trainer's own thread: success and failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cause::EXIT_FAILED;
use super::job::{self, ERRAND_PATIENCE, Job};
use super::machine::{Action, Event};
use super::member::{Member, OpenSection};
use super::options::Failure;
use super::section::{Protection, Section};
use super::state::State;
use crate::os::{process, signals};
use crate::{Deadline, Error, Result};

impl Job {
    /// The success path. It gives the error if the job turns out to have failed.
    pub fn finish(self: &Arc<Self>, member: &Arc<Member>) -> Result<()> {
        let is_last = self.lock().open_members().next().is_none();
        if is_last {
            self.update(end_own_sections);
            self.wait_for_sections(None);
            self.probe_now();
        } else if member.clean.is_pending() {
            self.wait_for_sections(Some(member.entered));
        }
        let may_clean = self.update(|state| {
            if is_last {
                state.drive(Event::Finish).contains(&Action::Clean)
            } else {
                !state.machine.is_failing()
            }
        });
        let cleaned = if may_clean {
            member.abort.take();
            member.clean.run()
        } else {
            Ok(())
        };
        if let Err(error) = &cleaned {
            self.raise(format!("clean failed: {error}").into());
        }
        if !self.lock().machine.is_failing() {
            self.part_with(member);
            return cleaned;
        }
        self.unwind(member);
        let state = self.lock();
        let is_first = state
            .cause
            .as_ref()
            .is_none_or(|cause| cause.was_raised_by(state.rank.rank));
        let job_error = state.error();
        drop(state);
        Err(cleaned
            .err()
            .filter(|_| is_first)
            .or(job_error)
            .unwrap_or_else(|| Error::failed("the job has failed")))
    }

    /// Takes a guard out of a healthy job, which ends with its last one.
    pub fn part_with(self: &Arc<Self>, member: &Arc<Member>) {
        let is_last = self.update(|state| {
            if state.machine.is_failing() || state.machine.is_over() {
                return false;
            }
            state.members.retain(|other| !Arc::ptr_eq(other, member));
            let remaining: Vec<_> = state
                .members
                .iter()
                .filter_map(|other| other.settings.as_ref())
                .collect();
            for &signal in member
                .settings
                .iter()
                .flat_map(|settings| &settings.stop_signals)
            {
                if !remaining
                    .iter()
                    .any(|settings| settings.stop_signals.contains(&signal))
                {
                    signals::set_stops(signal, false);
                }
            }
            match remaining.last() {
                Some(outer) => state.limits = outer.limits,
                None => state.post_finish(Instant::now()),
            }
            state.members.is_empty()
        });
        if is_last {
            self.end();
        }
    }

    /// Steps 1 and 2 of the failure path.
    pub fn raise(&self, failure: Failure) {
        self.update(|state| state.raise(failure));
        let printer = self.lock().reporter.printer.clone();
        printer.drain(Deadline::after(ERRAND_PATIENCE));
    }

    /// Steps 3 to 5.
    pub fn unwind(self: &Arc<Self>, member: &Member) {
        // The error ends the whole job, so every guard's save comes before any guard's abort.
        let members = self.update(|state| {
            state.drive(Event::Fail);
            end_own_sections(state);
            state.members.clone()
        });
        for saver in members
            .iter()
            .rev()
            .filter(|saver| saver.on_failure.is_pending())
        {
            let _section = Section::open(self, &Protection::default());
            if let Err(why) = saver.on_failure.run() {
                self.lock()
                    .reporter
                    .say(&format!("on_failure failed: {why}"));
            }
        }
        self.update(|state| state.drive(Event::Unwound));
        let canceller = self
            .wait(Deadline::Never, |state| !state.machine.must_stay())
            .canceller
            .clone();
        canceller.drain(Deadline::after(Duration::from_millis(100)));
        let may_abort = self.lock().may_abort;
        if may_abort && let Err(why) = member.abort.run() {
            self.lock().reporter.say(&format!("abort failed: {why}"));
        }
        let printer = self.lock().reporter.printer.clone();
        printer.drain(Deadline::after(Duration::from_millis(100)));
    }

    /// Fails every open guard, the innermost first.
    pub fn fail_all(self: &Arc<Self>, failure: Failure) {
        self.probe_now();
        self.raise(failure);
        let members = self.lock().members.clone();
        for member in members.iter().rev().filter(|member| member.leave()) {
            self.unwind(member);
        }
        self.stay_while_needed();
    }

    fn stay_while_needed(&self) {
        self.update(|state| {
            end_own_sections(state);
            state.drive(Event::Notice);
        });
        drop(self.wait(Deadline::Never, |state| !state.machine.must_stay()));
    }

    /// Brings the count of collectives up to date, for the report.
    pub fn probe_now(&self) {
        let probe = {
            let state = self.lock();
            let is_of_use = state.machine.is_running() && state.connection.lifeline.is_some();
            state.hook(|member| &member.probe).filter(|_| is_of_use)
        };
        if let Some(found) = probe.map(|probe| probe()) {
            let mut state = self.lock();
            state.watch.probe.collectives = found.collectives.or(state.watch.probe.collectives);
        }
    }

    /// A save that is still in flight must end before the group that it uses.
    fn wait_for_sections(&self, opened_since: Option<Instant>) {
        let (now, thread) = (Instant::now(), Some(process::thread_id()));
        // Not those that open later, or a thread that saves again and again could keep us for ever.
        let is_awaited = |section: &OpenSection| {
            section.thread != thread
                && opened_since <= Some(section.opened)
                && section.opened <= now
        };
        let is_over =
            |state: &State| state.machine.is_failing() || !state.sections.iter().any(is_awaited);
        let patience = self.lock().limits.protect;
        let state = self.wait(Deadline::after(patience), is_over);
        if !is_over(&state) && !state.machine.is_over() {
            state.reporter.say(&format!(
                "rank {} has finished, and still waits for a protected section to end",
                state.rank.rank
            ));
        }
        drop(state);
        drop(self.wait(Deadline::Never, is_over));
    }
}

/// A thread that leaves the guard has left its sections too, even if nothing was unwound.
fn end_own_sections(state: &mut State) {
    let thread = Some(process::thread_id());
    state.sections.retain(|section| section.thread != thread);
}

/// A failure must be known before a handler can hang. Success waits, as a handler may yet save.
pub fn at_start_of_exit(status: i32) {
    if status != 0 {
        at_exit(status);
    }
}

/// `exit(0)` inside a guard is success, and any other status is failure.
pub fn at_exit(status: i32) {
    let Some(job) = job::active() else { return };
    let (members, is_failing) = {
        let state = job.lock();
        (state.members.clone(), state.machine.is_failing())
    };
    let was_open = members.iter().any(|member| !member.has_left());
    if status == 0 {
        members
            .iter()
            .rev()
            .filter(|member| member.leave())
            .for_each(|member| drop(job.finish(member)));
        // What remains has called exit from its own clean hook.
        members.iter().for_each(|member| job.part_with(member));
    } else if was_open || !is_failing {
        let message = format!("the program called exit({status})");
        job.fail_all(Failure {
            exit_status: u8::try_from(status).ok(),
            is_printed: is_failing,
            ..message.into()
        });
    }
    if !job.lock().machine.is_failing() {
        return;
    }
    job.stay_while_needed();
    let (due, scout) = job.update(|state| {
        state.connection.withdraw();
        (state.exit_status(), state.connection.scout.clone())
    });
    scout.drain(Deadline::after(Duration::from_millis(100)));
    // 1 is what an uncaught error gives. A status that the program chose outside the guard stays.
    if due != status && (status == EXIT_FAILED || (status == 0 && was_open)) {
        process::change_exit_status(due);
    }
}
