//! All that a job knows, and the one function that brings it up to date.
//!
//! It lives under the job's lock. Nothing here blocks, or runs or drops the user's code.

use std::sync::Arc;
use std::time::Instant;

use super::STEPS;
use super::cause::{self, EXIT_FAILED};
use super::connection::Connection;
use super::lane::Lane;
use super::limits::{Limits, in_seconds};
use super::machine::{Action, Event, Machine, View, plus};
use super::member::{Member, OpenSection};
use super::options::Failure;
use super::preemption::{self, Preemption, Ruling};
use super::reporter::Reporter;
use super::settings::Settings;
use super::telling::LAST_WORDS;
use super::watch::Watch;
use super::watchdog::Watchdog;
use crate::lifeline::{Cause, CauseKind, Fact, Lifeline, Position, RankSet, Replicas};
use crate::os::poll::Waker;
use crate::os::{process, signals};
use crate::rank::Rank;
use crate::{Deadline, Error, Result, Status, registry};

pub struct State {
    pub machine: Machine,
    pub limits: Limits,
    pub rank: Rank,
    pub host: String,
    pub board: Replicas,
    pub connection: Connection,
    pub members: Vec<Arc<Member>>,
    pub sections: Vec<OpenSection>,
    pub label: String,
    pub preemption: Preemption,
    pub watch: Watch,
    pub reporter: Reporter,
    pub canceller: Lane,
    pub stack_printer: Lane,
    pub watchdog: Watchdog,
    /// The settled cause, once there is one.
    pub cause: Option<Cause>,
    pub may_abort: bool,
    /// The board's cause at the last announcement.
    pub announced: Option<Cause>,
    /// This rank's own error, and whether it has been printed.
    pub own: Option<(Cause, Failure, bool)>,
    term_release: Deadline,
    holds_term: bool,
    pub is_exiting: bool,
}

impl State {
    pub fn new(settings: &Settings, waker: &Arc<Waker>) -> Result<Self> {
        Ok(Self {
            machine: Machine::default(),
            limits: settings.limits,
            rank: settings.rank.clone(),
            host: process::host_name(),
            board: Replicas::default(),
            connection: Connection::new(waker),
            members: Vec::new(),
            sections: Vec::new(),
            label: String::new(),
            preemption: Preemption::default(),
            watch: Watch::new(waker),
            reporter: Reporter::new(waker),
            canceller: Lane::new("unhang-cancel", waker),
            stack_printer: Lane::new("unhang-stacks", waker),
            watchdog: Watchdog::start()?,
            cause: None,
            may_abort: false,
            announced: None,
            own: None,
            term_release: Deadline::Never,
            holds_term: false,
            is_exiting: false,
        })
    }

    pub fn open_members(&self) -> impl DoubleEndedIterator<Item = &Arc<Member>> {
        self.members.iter().filter(|member| !member.has_left())
    }

    /// The innermost guard's hook of some kind.
    pub fn hook<T: Clone>(&self, of: impl Fn(&Member) -> &Option<T>) -> Option<T> {
        self.members
            .iter()
            .rev()
            .find_map(|member| of(member).clone())
    }

    pub fn position(&self, now: Instant) -> Position {
        Position {
            rank: self.rank.rank,
            host: self.host.clone(),
            step: STEPS.get().count(),
            collectives: self.watch.probe.collectives,
            label: self.label.clone(),
            is_protected: !self.sections.is_empty(),
            is_finished: self.board.own().finished().contains(self.rank.rank),
            idle_ms: self.watch.activity.idle(now).as_millis() as u64,
        }
    }

    pub fn exit_status(&self) -> i32 {
        let own_status = self
            .own
            .as_ref()
            .and_then(|(_, failure, _)| failure.exit_status);
        match self
            .cause
            .as_ref()
            .or(self.board.own().cause())
            .map_or(EXIT_FAILED, |cause| cause.exit_status(self.rank.rank))
        {
            EXIT_FAILED => own_status.map_or(EXIT_FAILED, i32::from),
            status => status,
        }
    }

    /// The error for this rank's own code, once the cause is settled.
    pub fn error(&self) -> Option<Error> {
        self.cause
            .as_ref()
            .map(|cause| Error::failed(cause.summary()))
    }

    pub fn drive(&mut self, event: Event) -> Vec<Action> {
        self.drive_with(event, |_| {})
    }

    /// Feeds `event` to the machine, and does all that follows from it.
    pub fn drive_with(
        &mut self,
        mut event: Event,
        once_sent: impl FnOnce(&mut Self),
    ) -> Vec<Action> {
        let now = Instant::now();
        let mut once_sent = Some(once_sent);
        let mut taken = Vec::new();
        self.advance_preemption(now);
        loop {
            let view = self.view();
            let actions = self.machine.on(
                std::mem::replace(&mut event, Event::Tick),
                &view,
                &self.limits,
                now,
            );
            self.keep_promises(&view, now);
            self.connection.send(&mut self.board);
            once_sent.take().into_iter().for_each(|then| then(self));
            actions.iter().for_each(|&action| self.perform(action, now));
            if self.cause.is_some()
                && self.announced.as_ref() != self.board.own().cause()
                && self.machine.is_failing()
            {
                self.announce();
            }
            if self.cause.is_some() && self.reporter.is_idle() {
                self.board
                    .own_mut()
                    .post(Fact::Told(RankSet::of(self.rank.rank)));
            }
            let is_at_rest = actions.is_empty() && self.view() == view;
            taken.extend(actions);
            if is_at_rest {
                break;
            }
        }
        // The process may end as soon as the lock is let go.
        if self.machine.is_failing() && !self.machine.must_stay() {
            self.connection.lifeline.as_mut().map(Lifeline::hurry);
        }
        self.connection.send(&mut self.board);
        if self.is_exiting && self.reporter.is_idle() && self.connection.scout.is_idle() {
            self.watchdog.set(Deadline::Now, self.exit_status());
        }
        taken
    }

    pub fn wake_at(&self, now: Instant) -> Deadline {
        let term = Some(self.term_release)
            .filter(|&at| at > Deadline::At(now))
            .unwrap_or(Deadline::Never);
        self.machine
            .wake_at(&self.limits, now)
            .min(self.preemption.wake_at(self.limits.agree, now))
            .min(term)
    }

    fn view(&self) -> View {
        let (board, me) = (self.board.own(), self.rank.rank);
        let is_linked = self.connection.lifeline.is_some();
        // After a failure only those that answer count, as a holder may have died along with its parent.
        let holders = board.holders().without(&RankSet::of(me));
        let has_holder = is_linked
            && !if board.cause().is_some() {
                holders.among(board.heard())
            } else {
                holders.clone()
            }
            .is_empty();
        View {
            has_cause: board.cause().is_some(),
            awaits_better_cause: is_linked && board.cause().is_some_and(|cause| cause.is_symptom),
            all_finished: self
                .rank
                .world_size
                .is_some_and(|size| board.finished().covers(size)),
            all_heard: !is_linked || board.all_present_are_in(board.heard()),
            all_told: board.told().contains(me)
                && (!is_linked || board.all_present_are_in(board.told())),
            held_here: self
                .sections
                .iter()
                .filter(|section| !section.is_collective)
                .map(|section| section.limit)
                .max(),
            held_elsewhere: board.longest_hold(&holders).filter(|_| has_holder),
            has_save_to_make: self
                .members
                .iter()
                .any(|member| member.on_failure.is_pending()),
        }
    }

    /// Brings the deadline, the hold, SIGTERM and `step` into line with the machine.
    fn keep_promises(&mut self, view: &View, now: Instant) {
        if !self.is_exiting {
            self.watchdog.set(
                plus(self.machine.exit_by(&self.limits), LAST_WORDS),
                self.exit_status(),
            );
        }
        let hold = self.machine.hold(view, &self.limits, now);
        self.board.own_mut().set_hold(
            self.rank.rank,
            hold.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX)),
        );
        if self.machine.is_failing() {
            self.board
                .own_mut()
                .post(Fact::Heard(RankSet::of(self.rank.rank)));
        }
        if self.machine.is_over() {
            return;
        }
        if self.machine.is_failing() || self.preemption.ruling != Ruling::GoOn {
            STEPS.get().divert();
        } else {
            STEPS.get().let_through();
        }
        let own_limit = self.sections.iter().map(|section| section.limit).max();
        let limit = own_limit.max(view.held_elsewhere);
        // A section holds SIGTERM for its limit at most, so that it cannot make the process immortal.
        self.term_release = match limit {
            Some(limit) if signals::term_is_waiting() => {
                self.term_release.min(plus(Deadline::At(now), limit))
            }
            _ => Deadline::Never,
        };
        let is_saving = limit.is_some() && self.term_release > Deadline::At(now);
        let holds_term = if self.machine.is_failing() {
            self.machine.must_stay() || self.is_exiting
        } else {
            is_saving
        };
        if holds_term != std::mem::replace(&mut self.holds_term, holds_term) {
            if holds_term {
                signals::hold_term()
            } else {
                signals::release_term()
            }
        }
    }

    fn advance_preemption(&mut self, now: Instant) {
        if self.machine.is_over() {
            return;
        }
        let world_size = self
            .rank
            .world_size
            .filter(|&size| size == 1 || self.connection.lifeline.is_some());
        match (signals::take_stop_request().map(signals::name), world_size) {
            (Some(signal), Some(_)) => self.preemption.request(signal, self.board.own_mut()),
            (Some(signal), None) => self.reporter.say(&preemption::no_stop(
                self.rank.rank,
                &signal,
                "there is no lifeline to agree over",
            )),
            (None, _) => {}
        }
        let world_size = self.rank.world_size.unwrap_or(u32::MAX);
        let outcome = self.preemption.advance(
            self.board.own_mut(),
            self.rank.rank,
            world_size,
            STEPS.get(),
            self.limits.agree,
            now,
        );
        if let Some(outcome) = outcome.filter(|_| !self.machine.is_failing()) {
            self.reporter.say(&outcome);
        }
    }

    fn perform(&mut self, action: Action, now: Instant) {
        let slow_clean = |limit| {
            format!(
                "every rank finished {} ago, and clean has not returned",
                in_seconds(limit)
            )
        };
        match action {
            Action::Clean => self.post_finish(now),
            Action::ReportSlowClean => {
                self.reporter.say(&format!(
                    "rank {}: {}",
                    self.rank.rank,
                    slow_clean(self.limits.finish_report)
                ));
                self.print_stacks();
            }
            Action::GiveUpOnClean => {
                let cause = cause::at(
                    &self.position(now),
                    CauseKind::Teardown,
                    &slow_clean(self.limits.finish_timeout),
                );
                self.board.own_mut().post(Fact::Cause(cause));
            }
            Action::Announce => self.announce(),
            Action::CancelReadAhead => {
                let reason = Error::new(
                    Status::Cancelled,
                    self.cause.as_ref().map(Cause::summary).unwrap_or_default(),
                );
                self.canceller
                    .push(move || registry::cancel_read_ahead(&reason));
            }
            Action::Abort => self.may_abort = true,
            Action::GraceOver => self.exit(None),
            Action::DeadlineOver => {
                let late = format!(
                    "rank {} is still running {} after the failure",
                    self.rank.rank,
                    in_seconds(self.limits.deadline)
                );
                if self.limits.may_exit {
                    self.exit(Some(format!(
                        "{late}, and exits now with status {}",
                        self.exit_status()
                    )));
                } else {
                    self.reporter
                        .say(&format!("{late}; call disarm if it has recovered"));
                    self.print_stacks();
                }
            }
        }
    }

    pub fn post_finish(&mut self, now: Instant) {
        let finisher = Fact::Finisher(cause::now_us(), self.position(now));
        self.board.own_mut().post(finisher);
        self.board
            .own_mut()
            .post(Fact::Finished(RankSet::of(self.rank.rank)));
    }
}
