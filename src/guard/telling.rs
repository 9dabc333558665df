//! What a rank says about a failure, and in which order: its own error, the cause, its last words.

use std::time::{Duration, Instant};

use super::cause::{self, EXIT_FAILED};
use super::machine::{Event, plus};
use super::options::Failure;
use super::state::State;
use crate::Deadline;
use crate::lifeline::{Cause, CauseKind, Fact};
use crate::os::process;

/// How long the last message, the flush and the stacks get before the process ends without them.
pub const LAST_WORDS: Duration = Duration::from_millis(200);

impl State {
    /// Steps 1 and 2 of the failure path: arms the deadline, sends the notice, prints the error.
    pub fn raise(&mut self, failure: Failure) {
        let had_noticed = self.machine.has_noticed();
        if !self.machine.is_failing() && self.limits.may_exit && self.sections.is_empty() {
            // Before anything that allocates, as the failure may be a lack of memory.
            self.watchdog.set(
                plus(Deadline::after(LAST_WORDS), self.limits.deadline),
                EXIT_FAILED,
            );
        }
        if self.own.is_none() {
            let own = cause::of_failure(&self.position(Instant::now()), &failure);
            let may_be_first =
                self.cause.is_none() && self.board.own().cause().is_none_or(|known| own < *known);
            let repeats_the_cause = had_noticed
                && self.cause.as_ref().is_some_and(|known| {
                    own.message.contains(&known.summary()) || own.message.contains(&known.message)
                });
            if may_be_first {
                self.board.own_mut().post(Fact::Cause(own.clone()));
            } else if !own.is_symptom && !failure.is_printed && !repeats_the_cause {
                self.reporter.say(&format!("also, {}", own.summary()));
            }
            let prints_now = may_be_first && !own.is_symptom;
            self.own = Some((own.clone(), failure, false));
            self.drive_with(Event::Fail, |state| {
                if prints_now {
                    state.print_own(&own);
                }
            });
        } else {
            self.drive(Event::Fail);
        }
    }

    fn print_own(&mut self, cause: &Cause) {
        if let Some((_, failure, is_printed @ false)) = &mut self.own {
            *is_printed = true;
            let whole =
                if failure.traceback.is_empty() && !cause.summary().ends_with(&failure.message) {
                    &failure.message
                } else {
                    &failure.traceback
                };
            self.reporter.say(&format!(
                "{}\n{}",
                cause.summary(),
                if failure.is_printed { "" } else { whole }
            ));
            self.reporter.write_error_file(cause, self.rank.rank);
        }
    }

    /// Prints the settled cause. It runs again if word of an earlier failure comes late.
    pub(super) fn announce(&mut self) {
        let Some(found) = self.board.own().cause().cloned() else {
            return;
        };
        let cause = match self.board.own().finisher() {
            Some(finished)
                if found.kind == CauseKind::Engine
                    && !self.board.own().finished().contains(found.rank) =>
            {
                cause::as_uneven(found.clone(), finished)
            }
            _ => found.clone(),
        };
        let me = self.rank.rank;
        let is_repeat = self
            .cause
            .as_ref()
            .is_some_and(|known| known.summary() == cause.summary());
        if cause.was_raised_by(me) {
            self.print_own(&cause);
        } else if !is_repeat {
            let correction = if self.cause.is_some() {
                " (an earlier cause has come to light)"
            } else {
                ""
            };
            self.reporter
                .say(&format!("rank {me} stops{correction}: {}", cause.summary()));
            self.reporter.write_error_file(&cause, me);
        }
        // Both write the same bytes, so the report survives the loss of either.
        if me == cause.reporter || me == 0 {
            self.reporter.write_report(&cause, self.rank.world_size);
        }
        self.announced = Some(found);
        self.cause = Some(cause);
    }

    pub fn print_stacks(&self) {
        if let Some(print_stacks) = self
            .hook(|member| &member.print_stacks)
            .filter(|_| self.stack_printer.is_idle())
        {
            let printer = self.reporter.printer.clone();
            self.stack_printer.push(move || {
                printer.drain(Deadline::after(LAST_WORDS));
                print_stacks(false);
            });
        }
    }

    /// Ends the process, once the last words are out or their time is up.
    pub(super) fn exit(&mut self, complaint: Option<String>) {
        self.is_exiting = true;
        self.watchdog
            .set(Deadline::after(LAST_WORDS), self.exit_status());
        let flush = self.hook(|member| &member.flush);
        self.connection.withdraw();
        self.reporter.filer.push(move || {
            process::flush_stdio();
            flush.inspect(|flush| flush());
        });
        if let Some(complaint) = complaint {
            self.reporter.say(&complaint);
            // Reading another thread's stack can crash, so it comes after all that matters.
            if let Some(print_stacks) = self.hook(|member| &member.print_stacks) {
                let filer = self.reporter.filer.clone();
                self.reporter.printer.push(move || {
                    filer.drain(Deadline::after(LAST_WORDS / 4));
                    print_stacks(true);
                });
            }
        }
    }
}
