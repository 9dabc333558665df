//! All that the guard knows, and the one function that changes it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::announcer::{self, Announcer};
use super::context::Context;
use super::deaths::Deaths;
use super::losses::{self, Carry};
use super::machine::{HOLDERS_WAIT, Input, Machine, Output, View};
use super::messages::{Action, Controls, Event, Readings};
use super::monitoring::Monitoring;
use super::orphans;
use super::preemption::{Preemption, Ruling};
use super::sections::{Needs, Sections};
use super::signalling::{Reprieve, SignalHold};
use crate::Deadline;
use crate::guard::config::Limits;
use crate::guard::report::cause::{EXIT_FAILED, EXIT_FOLLOWED};
use crate::guard::report::in_seconds;
use crate::lifeline::{
    Cause, CauseKind, Departure, Fact, News, Position, RankSet, Replica, Replicas,
};
use crate::rank::Rank;

/// How long after the failure the engine's diagnostics hold the exit.
const DUMP_PATIENCE: Duration = Duration::from_secs(10);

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

/// What a process's earlier guards leave to its next one.
#[derive(Clone, Default)]
pub struct History {
    /// The first guard number since the process last recovered from a failure.
    healthy_from: u32,
    reprieve: Reprieve,
}

pub struct Policy {
    limits: Limits,
    rank: Rank,
    host: String,
    label: String,
    /// The facts that the ranks share. The cause is here, and nowhere else.
    replicas: Replicas,
    parts: Parts,
}

/// Each decides on one matter, with what a [`Context`] lends it.
struct Parts {
    main_thread: i64,
    machine: Machine,
    announcer: Announcer,
    sections: Sections,
    preemption: Preemption,
    monitoring: Monitoring,
    /// A rank leaves a group once. What a probe says of it afterwards may be stale.
    left_groups: BTreeSet<String>,
    carry: Carry,
    deaths: Deaths,
    reprieve: Reprieve,
    term: SignalHold,
    interrupt: SignalHold,
    may_abort: bool,
    is_written: bool,
    /// Set once the guard has decided to end the process.
    exit_at: Option<Deadline>,
}

impl Policy {
    pub fn new(
        limits: Limits,
        rank: Rank,
        host: String,
        main_thread: i64,
        history: History,
        now: Instant,
    ) -> Self {
        let parts = Parts {
            main_thread,
            machine: Machine::default(),
            announcer: Announcer::default(),
            sections: Sections::default(),
            preemption: Preemption::default(),
            monitoring: Monitoring::new(now),
            left_groups: BTreeSet::new(),
            carry: Carry::new(history.healthy_from),
            deaths: Deaths::default(),
            reprieve: history.reprieve,
            term: SignalHold::default(),
            interrupt: SignalHold::default(),
            may_abort: false,
            is_written: false,
            exit_at: None,
        };
        Self {
            limits,
            rank,
            host,
            label: String::new(),
            replicas: Replicas::default(),
            parts,
        }
    }

    /// Gives what to do. Once that is done, send [`Event::Tick`], until there is nothing.
    pub fn on(&mut self, event: Event, readings: &Readings) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.is_over() {
            return actions;
        }
        let event = self.reconfigure(event, readings.now);
        if matches!(event, Event::Check(_)) {
            let Parts {
                machine,
                monitoring,
                ..
            } = &mut self.parts;
            machine.excuse(monitoring.excuse_pause(readings.now));
        }
        self.parts.monitoring.note_progress(readings);
        let context = &mut Context {
            here: self.position(readings),
            world_size: self.rank.world_size,
            limits: &self.limits,
            readings,
            replicas: &mut self.replicas,
            actions: &mut actions,
        };
        if let Event::Orphaned(launcher) = &event
            && self.parts.machine.is_running()
        {
            orphans::report(launcher, self.rank.local_rank, context);
        }
        let input = self.parts.take(event, context);
        self.parts.settle(input, context);
        self.parts.is_written = readings.is_written && actions.is_empty();
        actions
    }

    fn reconfigure(&mut self, event: Event, now: Instant) -> Event {
        match event {
            Event::Configure(limits) => self.limits = limits,
            Event::Connect(rank, generation) => {
                (self.rank, self.replicas) = (rank, Replicas::new(generation));
                self.parts.preemption = Preemption::default();
                self.parts.left_groups.clear();
                self.parts.monitoring.expect_ranks(now);
            }
            Event::StartOver => {
                self.replicas = Replicas::default();
                self.parts.machine = Machine::default();
                self.parts.preemption = Preemption::default();
                self.parts.left_groups.clear();
                self.parts.monitoring = Monitoring::new(now);
            }
            other => return other,
        }
        Event::Tick
    }

    pub fn position(&self, readings: &Readings) -> Position {
        Position {
            rank: self.rank.rank,
            host: self.host.clone(),
            step: readings.steps,
            collectives: self.parts.monitoring.collectives(readings),
            label: self.label.clone(),
            is_protected: self.section_count() > 0,
            is_finished: self.replica().finished().contains(self.rank.rank),
            idle_ms: self.parts.monitoring.idle(readings.now).as_millis() as u64,
        }
    }

    pub fn controls(&self) -> Controls {
        let Parts {
            machine,
            term,
            interrupt,
            exit_at,
            ..
        } = &self.parts;
        let is_on = !self.is_over();
        Controls {
            exit_at: exit_at.filter(|_| is_on).unwrap_or(
                machine
                    .exit_by(&self.limits)
                    .plus(self.limits.last_output()),
            ),
            exit_status: self.exit_status(),
            diverts_steps: is_on && (self.is_failing() || self.ruling() != Ruling::GoOn),
            holds_term: match self.is_failing() {
                true => machine.must_stay() || exit_at.is_some(),
                false => is_on && term.is_on(),
            },
            holds_interrupt: is_on && interrupt.is_on(),
            may_die: (self.parts.deaths.is_dying())
                .then(|| !machine.must_stay() && self.parts.is_written),
        }
    }

    /// When the next [`Event::Check`] is due.
    pub fn wake_at(&self, now: Instant) -> Deadline {
        let Parts {
            machine,
            preemption,
            monitoring,
            term,
            interrupt,
            ..
        } = &self.parts;
        let timers = preemption.timers(self.limits.agree).into_iter();
        timers
            .chain([term.next_change(), interrupt.next_change()])
            .filter(|&time| time > Deadline::At(now))
            .fold(machine.wake_at(&self.limits, now), Deadline::min)
            .min(if self.is_over() {
                Deadline::Never
            } else {
                monitoring.due()
            })
    }

    /// Brings `history` up to date, at the end. `next_number` is the next guard's.
    pub fn bequeath(&self, history: &mut History, next_number: u32) {
        match self.is_failing() {
            true => {
                *history = History {
                    healthy_from: next_number,
                    ..History::default()
                }
            }
            false => history.reprieve = self.parts.reprieve.clone(),
        }
    }

    /// Only reports show it, so it is no event.
    pub fn set_label(&mut self, label: String) {
        self.label = label;
    }

    /// For the lifeline, which merges the other ranks' facts in. Send an event afterwards.
    pub fn replicas(&mut self) -> &mut Replicas {
        &mut self.replicas
    }

    pub fn replica(&self) -> &Replica {
        self.replicas.own()
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    pub fn ruling(&self) -> Ruling {
        self.parts.preemption.ruling()
    }

    pub fn is_running(&self) -> bool {
        self.parts.machine.is_running()
    }

    pub fn is_cleaning(&self) -> bool {
        self.parts.machine.is_cleaning()
    }

    pub fn is_failing(&self) -> bool {
        self.parts.machine.is_failing()
    }

    pub fn is_exiting(&self) -> bool {
        self.is_running() && self.parts.monitoring.exiting.is_on()
    }

    pub fn is_over(&self) -> bool {
        self.parts.machine.is_over()
    }

    /// Whether the job has failed, and the other ranks still need this one to stay.
    pub fn must_stay(&self) -> bool {
        self.parts.machine.must_stay()
    }

    pub fn is_unwinding(&self) -> bool {
        self.parts.machine.is_unwinding()
    }

    pub fn is_held_by_another_rank(&self) -> bool {
        self.parts.machine.is_held_by_another_rank()
    }

    pub fn section_count(&self) -> usize {
        self.parts.sections.count()
    }

    /// The longest limit among the sections that need no other rank, leaving out this thread's.
    pub fn longest_section_beside(&self, thread: Option<i64>) -> Option<Duration> {
        self.parts.sections.longest_beside(thread)
    }

    pub fn failing_since(&self) -> Option<Instant> {
        self.parts.machine.failing_since()
    }

    pub fn awaits_description(&self) -> bool {
        self.is_failing() && self.parts.announcer.awaits_description()
    }

    pub fn may_abort(&self) -> bool {
        self.parts.may_abort
    }

    pub fn has_own_error(&self) -> bool {
        self.parts.announcer.has_own_error()
    }

    /// Whether the cause is about to be settled, with no more help from this rank's trainer.
    pub fn is_settling(&self) -> bool {
        self.is_failing() && !self.parts.announcer.is_settled() && !self.awaits_description()
    }

    /// Whether this thread is in a section that can end without the other ranks.
    pub fn protects(&self, thread: i64) -> bool {
        self.parts.sections.longest_on(thread).is_some()
    }

    pub fn has_sections_of_others(&self, thread: i64, ids: Range<u64>) -> bool {
        self.parts.sections.has_others_than(thread, ids)
    }

    /// The failure, once its cause is settled.
    pub fn outcome(&self) -> Option<Outcome> {
        let cause = self
            .replica()
            .cause()
            .filter(|_| self.parts.announcer.is_settled())?;
        Some(Outcome {
            cause: cause.clone(),
            is_local: cause.was_raised_by(self.rank.rank),
            exit_status: self.exit_status(),
        })
    }

    pub fn exit_status(&self) -> i32 {
        self.parts
            .exit_status(self.replica(), self.rank.rank, &self.limits)
    }
}

impl Parts {
    /// Hands the event to the part that it concerns, and gives what it means to the machine.
    fn take(&mut self, event: Event, context: &mut Context) -> Input {
        let is_running = self.machine.is_running();
        match event {
            Event::Finish => return Input::Finish,
            Event::Notice => return Input::Notice,
            Event::Unwind => return Input::Fail,
            Event::Unwound => return Input::Unwound,
            Event::End => return Input::End,
            Event::Raise(failure) => {
                let was_signalled = !self.reprieve.signal().is_empty();
                (self.announcer).raise(failure, self.machine.has_noticed(), was_signalled, context);
                return Input::Fail;
            }
            Event::Check(unreachable) if context.replica().cause().is_none() => {
                let stop_step = match self.preemption.ruling() {
                    Ruling::StopAt(step) => Some(step),
                    _ => None,
                };
                self.monitoring.check(unreachable, stop_step, context);
            }
            Event::Asked if is_running => self.monitoring.probe_for_an_answer(context),
            Event::Examined(found) => self.monitoring.take_diagnosis(found, context),
            Event::News(news) => self.take_news(news, context),
            // After a failure that has only been named, the counts still go into its description.
            Event::Sampled(sample, taken) if !self.machine.is_cleaning() => {
                self.monitoring.take_sample(sample, taken, context);
            }
            Event::LeaveGroups(sample, name) if is_running => {
                let groups = sample.groups.clone().into_iter();
                self.monitoring
                    .take_sample(sample, context.readings.now, context);
                let left = groups
                    .filter(|group| name.as_ref().is_none_or(|name| *name == group.name))
                    .filter(|group| self.left_groups.insert(group.name.clone()));
                let departures = left.map(|group| Departure {
                    group: group.name,
                    entered: group.entered,
                    position: context.here.clone(),
                });
                context.post(Fact::Departures(departures.collect()));
            }
            Event::FailedAtStartup(cause) if is_running => context.post(Fact::Cause(cause)),
            Event::ScriptEnded => self.monitoring.exiting.begin(context.readings.now),
            Event::WorkerDied(name, death) => self.announcer.note_worker(name, death),
            Event::Dying(words) => self.deaths.die(*words, &self.announcer, context),
            Event::KillsCounted(found) => self.deaths.take_count(found, context),
            Event::OpenSection(id, section) => self.sections.open(id, section),
            Event::CloseSection(id) => self.sections.close(id),
            Event::LeaveSections(thread) => self.sections.close_those_of(thread),
            Event::StopRequested(signal) => self.preemption.request(signal, context),
            Event::StepsDiverted(count) => self.preemption.answer(count, context),
            Event::Signalled(signal) => self.reprieve.note(signal, context),
            Event::EngineSignalled(signal) => self.reprieve.note_for_engine(signal, context),
            _ => {}
        }
        Input::Tick
    }

    fn take_news(&mut self, news: News, context: &mut Context) {
        let me = context.here.rank;
        match news {
            News::Wanted(ranks) => context.actions.push(Action::LookUp(ranks)),
            News::Lost { generation, rank, host, death } => losses::record(generation, rank, host, death, context),
            News::EndedUnseen(rank, host) => context.say(format!("rank {rank} on {host} ended while the lifeline was down, and may have finished or failed")),
            News::Unreachable(rank, host) => {
                let limit = in_seconds(context.limits.unreachable);
                context.say(format!("rank {me} has not reached rank {rank} on {host} for {limit}; the job goes on while its steps do"));
            }
            News::Survey { origin, number } => self.monitoring.answer_survey(origin, number, context),
            News::Positions { number, positions } => self.monitoring.take_answers(number, positions),
            News::ShowStacks => context.actions.push(Action::AskForStacks(RankSet::of(me))),
            News::Question { .. } | News::Answers { .. } => {}
        }
    }

    /// Lets everything follow that follows from the state.
    fn settle(&mut self, mut input: Input, context: &mut Context) {
        let (now, limits) = (context.readings.now, context.limits);
        self.preemption.advance(context);
        self.carry.update(context);
        self.announcer.explain(self.monitoring.sample(), context);
        self.monitoring
            .share_findings(self.announcer.is_settled(), context);
        if !self.announcer.is_settled() {
            self.deaths.explain(context);
        }
        let view = loop {
            let advanced = self
                .monitoring
                .last_advance()
                .filter(|_| self.preemption.ruling() == Ruling::GoOn);
            self.reprieve
                .update(self.machine.failing_since(), advanced, context);
            let view = self.view(context);
            let outputs = self.machine.on(
                std::mem::replace(&mut input, Input::Tick),
                &view,
                limits,
                now,
            );
            let hold = self.machine.hold(&view, limits, now);
            let hold = hold.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX));
            context.replicas.own_mut().set_hold(context.here.rank, hold);
            outputs
                .iter()
                .for_each(|&output| self.follow(output, context));
            if self.machine.is_failing() && !self.deaths.is_counting() {
                if self.sections.longest(Needs::Nothing).is_some() {
                    context.enrol(Fact::Protected);
                }
                context.enrol(Fact::Heard);
                if self.announcer.is_settled() {
                    self.announcer.announce(context);
                    if context.readings.is_written && context.actions.is_empty() {
                        context.enrol(Fact::Told);
                    }
                }
            }
            if outputs.is_empty() && self.view(context) == view {
                break view;
            }
        };
        self.hold_signals(&view, context);
        if self.exit_at.is_some() && context.readings.is_written && context.actions.is_empty() {
            self.exit_at = Some(Deadline::Now);
        }
    }

    fn view(&self, context: &Context) -> View {
        let (replica, me) = (context.replica(), context.here.rank);
        let (cause, is_linked) = (replica.cause(), context.readings.has_lifeline);
        let generation = context.replicas.generation();
        let later = || {
            context
                .replicas
                .others()
                .filter(|&(other, _)| other > generation)
        };
        let peers = self.possible_holders(context).without(&RankSet::of(me));
        let (peers, is_dying) = (self.deaths.keepers(peers, context), self.deaths.is_dying());
        let holds_ahead = later().filter_map(|(_, later)| later.longest_hold(later.joined()));
        let held_elsewhere = replica
            .longest_hold(&peers)
            .max(self.deaths.hold_for_a_crash(context))
            .max(holds_ahead.max().filter(|_| cause.is_some() && !is_dying));
        // Ranks that have left may be in their next guard, and the lifeline needs a moment to find them.
        let left = replica.finished().among(replica.gone());
        let unfound = later().fold(left, |left, (_, later)| left.without(later.joined()));
        let leaves_processes = replica.lost().is_empty()
            && replica.obituary().is_none_or(|it| it.worker.is_some())
            && cause.is_none_or(|cause| cause.was_raised_by(cause.reporter));
        let dump = (cause.is_some() && context.readings.has_dump_to_write).then_some(DUMP_PATIENCE);
        View {
            has_cause: cause.is_some(),
            explanation_wait: announcer::explanation_wait(replica, is_linked),
            all_finished: context
                .world_size
                .is_some_and(|size| replica.finished().covers(size)),
            all_heard: !is_linked
                || (replica.all_present_are_in(replica.heard()) && unfound.is_empty()),
            all_told: replica.told().contains(me)
                && (!is_linked || replica.all_present_are_in(replica.told())),
            held_here: self
                .sections
                .longest(if leaves_processes {
                    Needs::Processes
                } else {
                    Needs::Nothing
                })
                .max(dump)
                .filter(|_| !is_dying),
            held_elsewhere: held_elsewhere.filter(|_| is_linked),
            has_save_to_make: context.readings.has_save_to_make && !is_dying,
            has_stuck_save: context.readings.has_stuck_save && !is_dying,
            spared_until: self.reprieve.until(),
        }
    }

    /// A holder may have died along with its parent, so after a failure each has to answer in time.
    fn possible_holders(&self, context: &Context) -> RankSet {
        let replica = context.replica();
        if replica.cause().is_none() {
            return replica.joined().clone();
        }
        let since = self.machine.failing_since().unwrap_or(context.readings.now);
        match context.has_passed(Deadline::At(since).plus(context.limits.notice.min(HOLDERS_WAIT)))
        {
            true => replica.heard().clone(),
            false => RankSet::from_iter([replica.heard(), &replica.present()]),
        }
    }

    fn hold_signals(&mut self, view: &View, context: &mut Context) {
        let Readings {
            now,
            term_is_waiting,
            interrupt_is_waiting,
            ..
        } = *context.readings;
        let longest = self
            .sections
            .longest(Needs::Trainers)
            .max(view.held_elsewhere);
        self.term.update(longest, term_is_waiting, now);
        if self.interrupt.update(
            self.sections.longest_on(self.main_thread),
            interrupt_is_waiting,
            now,
        ) {
            let me = context.here.rank;
            context.say(format!("rank {me} holds Ctrl-C until its protected section ends; a second one interrupts it"));
        }
    }

    fn follow(&mut self, output: Output, context: &mut Context) {
        let (me, limits) = (context.here.rank, context.limits);
        let slow_clean = |limit| {
            format!(
                "every rank finished {} ago, and clean has not returned",
                in_seconds(limit)
            )
        };
        let late = || {
            format!(
                "rank {me} is still running {} after the failure",
                in_seconds(limits.deadline)
            )
        };
        match output {
            Output::Announce if self.deaths.is_dying() => self.announcer.announce(context),
            // None of the program's code runs in a process that has crashed.
            _ if self.deaths.is_dying() => {}
            Output::Clean => {
                context.post(Fact::Finisher(
                    context.readings.time_us,
                    context.here.clone(),
                ));
                context.enrol(Fact::Finished);
            }
            Output::ReportSlowClean => {
                context.say(format!("rank {me}: {}", slow_clean(limits.finish_report)));
                context.actions.push(Action::PrintStacks);
            }
            Output::GiveUpOnClean => {
                let cause = context.cause(CauseKind::Teardown, &slow_clean(limits.finish_timeout));
                context.post(Fact::Cause(cause));
            }
            Output::Announce => {
                self.announcer.announce(context);
                context
                    .actions
                    .extend(context.readings.has_dump_to_write.then_some(Action::Dump));
            }
            Output::CancelReadAhead => {
                let reason = context.replica().cause().map(Cause::summary);
                context.actions.extend(reason.map(Action::CancelReadAhead));
            }
            Output::SaveForTrainer => {
                context.say(format!("rank {me} has not noticed the failure, so its on_failure runs on another thread"));
                context.actions.push(Action::SaveForTrainer);
            }
            Output::Abort => self.may_abort = true,
            Output::ReportSpared => {
                let (signal, limit) = (self.reprieve.signal(), in_seconds(limits.protect));
                context.say(format!("rank {me} got {signal} and may be saving, so it is left up to {limit} to exit (UNHANG_PROTECT)"));
            }
            Output::DeadlineOver if !limits.may_exit => {
                context.say(format!("{}; call disarm if it has recovered", late()));
                context.actions.push(Action::PrintStacks);
            }
            Output::GraceOver | Output::DeadlineOver => {
                let is_stuck = output == Output::DeadlineOver;
                if is_stuck {
                    let status = self.exit_status(context.replica(), me, limits);
                    context.say(format!("{}, and exits now with status {status}", late()));
                }
                context.actions.push(Action::PrepareExit { is_stuck });
                self.exit_at = Some(context.after(limits.last_output()));
            }
        }
    }

    fn exit_status(&self, replica: &Replica, rank: u32, limits: &Limits) -> i32 {
        match replica
            .cause()
            .map_or(EXIT_FAILED, |cause| cause.exit_status(rank))
        {
            EXIT_FAILED => self
                .announcer
                .own_exit_status()
                .map_or(EXIT_FAILED, i32::from),
            EXIT_FOLLOWED if limits.abort_ends_job => EXIT_FAILED,
            status => status,
        }
    }
}
