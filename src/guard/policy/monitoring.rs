//! Looks for trouble that raises no error: uneven input, a silent host, a stall, an absent rank.

use std::time::{Duration, Instant};

use super::context::Context;
use super::exiting::Exiting;
use super::findings::Findings;
use super::messages::{Action, Diagnosis, Readings};
use super::stall::{Activity, Surveys};
use super::uneven;
use crate::Deadline;
use crate::guard::config::{Limits, Sample};
use crate::guard::report::{cause, in_seconds};
use crate::lifeline::{CauseKind, Fact, Position, RankSet};

/// How long a rank must be seen waiting for a finished one before that counts as proof.
const UNEVEN_PROOF: Duration = Duration::from_secs(3);
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const SAMPLE_PERIOD_ONCE_A_RANK_HAS_LEFT: Duration = Duration::from_millis(500);
const SAMPLE_PERIOD_WHILE_ASKED: Duration = Duration::from_millis(50);
/// Ranks may start a minute apart, so only a longer absence is worth a word.
const ABSENCE_AT_START: Duration = Duration::from_secs(120);
/// Once the job advances, the others are running, and should have joined.
const ABSENCE_IN_TRAINING: Duration = Duration::from_secs(5);
const LONGEST_HICCUP: Duration = Duration::from_millis(100);

pub struct Monitoring {
    activity: Activity,
    sample: Sample,
    sample_unchanged_since: Instant,
    last_probe: Instant,
    next_look_at_groups: Deadline,
    /// When to say which ranks have not joined, unless that has been done.
    roll_call: Option<Deadline>,
    /// When the next check is due at the latest.
    due: Deadline,
    surveys: Surveys,
    findings: Findings,
    pub exiting: Exiting,
    has_advanced: bool,
    /// The agreed stop step, while this rank has not reached it.
    stop_ahead: Option<u64>,
}

impl Monitoring {
    pub fn new(now: Instant) -> Self {
        Self {
            activity: Activity::new(now),
            sample: Sample::default(),
            sample_unchanged_since: now,
            last_probe: now,
            next_look_at_groups: Deadline::Now,
            roll_call: None,
            due: Deadline::Never,
            surveys: Surveys::default(),
            findings: Findings::default(),
            exiting: Exiting::default(),
            has_advanced: false,
            stop_ahead: None,
        }
    }

    pub fn sample(&self) -> &Sample {
        &self.sample
    }

    pub fn idle(&self, now: Instant) -> Duration {
        self.activity.idle(now)
    }

    pub fn last_advance(&self) -> Option<Instant> {
        self.activity.idle_since()
    }

    pub fn due(&self) -> Deadline {
        self.due
    }

    pub fn expect_ranks(&mut self, now: Instant) {
        self.roll_call = Some(Deadline::At(now).plus(ABSENCE_AT_START));
    }

    /// Gives the time in which the whole process did not run. A suspended job has not stalled.
    pub fn excuse_pause(&mut self, now: Instant) -> Duration {
        let pause = match std::mem::replace(&mut self.due, Deadline::Never) {
            Deadline::At(due) if now > due + LONGEST_HICCUP => now - due,
            _ => Duration::ZERO,
        };
        self.activity.excuse(pause, now);
        pause
    }

    pub fn take_sample(&mut self, mut sample: Sample, taken: Instant, context: &mut Context) {
        sample.probe.collectives = sample.probe.collectives.or(self.sample.probe.collectives);
        context.here.collectives = sample.probe.collectives;
        if sample != self.sample {
            (self.sample, self.sample_unchanged_since) = (sample, taken);
        } else if taken - self.sample_unchanged_since >= UNEVEN_PROOF
            && context.replica().cause().is_none()
            && let Some(short) = uneven::awaited_in_vain(&sample, context.replica())
        {
            let uneven = cause::as_uneven(context.cause(CauseKind::Uneven, ""), short);
            context.post(Fact::Cause(uneven));
        }
    }

    pub fn answer_survey(&mut self, origin: u32, number: u32, context: &mut Context) {
        let (now, limits) = (context.readings.now, self.stall_limits(context));
        self.surveys
            .stand_by(context.here.rank, origin, &limits, now);
        let here = context.here.clone();
        context.actions.push(Action::AnswerSurvey {
            origin,
            number,
            here,
        });
    }

    pub fn take_answers(&mut self, number: u32, positions: Vec<Position>) {
        self.surveys.take_answers(number, positions);
    }

    pub fn note_progress(&mut self, readings: &Readings) {
        self.has_advanced |=
            self.activity
                .sample(readings.steps, self.collectives(readings), readings.now);
    }

    pub fn collectives(&self, readings: &Readings) -> Option<u64> {
        self.sample.probe.collectives.or(readings.recorded_calls)
    }

    pub fn take_diagnosis(&mut self, found: Diagnosis, context: &mut Context) {
        self.follow_progress(context);
        self.findings
            .take_diagnosis(found, self.activity.longest_pause(), context);
    }

    fn follow_progress(&mut self, context: &mut Context) {
        if std::mem::take(&mut self.has_advanced) {
            self.findings.resume(context);
        }
    }

    /// Passes on what has been found, for as long as the cause is open.
    pub fn share_findings(&mut self, is_settled: bool, context: &mut Context) {
        self.findings.print_bulletin(context);
        if !is_settled && !self.has_advanced {
            self.findings.explain_timeout(context);
        }
    }

    /// For a job that has not failed.
    pub fn check(
        &mut self,
        unreachable: Option<(u32, String)>,
        stop_step: Option<u64>,
        context: &mut Context,
    ) {
        let stop_ahead = stop_step.filter(|&stop| context.here.step < stop);
        if std::mem::replace(&mut self.stop_ahead, stop_ahead) != stop_ahead {
            self.surveys.start_over();
            self.findings.start_over();
        }
        if let Some((rank, host)) = unreachable {
            self.check_unreachable(rank, host, context);
        }
        self.follow_progress(context);
        let exit_report = self.exiting.check(self.last_advance(), context);
        self.check_stall(context);
        let next_look = self.findings.check(self.activity.longest_pause(), context);
        self.call_roll(context);
        let (now, period) = (context.readings.now, sample_period(context));
        self.probe_if_older(period, context);
        let next = Deadline::At(self.last_probe)
            .plus(period)
            .min(self.next_survey(context))
            .min(next_look)
            .min(exit_report);
        self.due = next
            .min(self.roll_call.unwrap_or(Deadline::Never))
            .max(Deadline::At(now));
    }

    pub fn probe_for_an_answer(&mut self, context: &mut Context) {
        self.probe_if_older(SAMPLE_PERIOD_WHILE_ASKED, context);
    }

    fn probe_if_older(&mut self, period: Duration, context: &mut Context) {
        if context.readings.now - self.last_probe >= period {
            self.last_probe = context.readings.now;
            let wants_groups = self.wants_groups(context);
            context
                .actions
                .extend((!context.here.is_finished).then_some(Action::Probe { wants_groups }));
        }
    }

    /// Only a rank that has stopped advancing can be waiting in vain.
    fn wants_groups(&mut self, context: &Context) -> bool {
        let is_idle = self.idle(context.readings.now) >= 2 * SAMPLE_PERIOD_ONCE_A_RANK_HAS_LEFT;
        if is_idle
            && context.replica().has_departures()
            && context.has_passed(self.next_look_at_groups)
        {
            self.next_look_at_groups = context.after(UNEVEN_PROOF);
            return true;
        }
        uneven::is_suspected(&self.sample, context.replica())
    }

    fn check_unreachable(&self, rank: u32, host: String, context: &mut Context) {
        let Context {
            here,
            limits,
            readings,
            ..
        } = context;
        let idle = self.activity.idle_since().map(|since| readings.now - since);
        if idle >= Some(limits.unreachable) && !here.is_finished && !here.is_protected {
            let limit = in_seconds(limits.unreachable);
            let why = format!("its host has not answered for {limit}, and the steps have stopped");
            let cause = cause::of_absent(
                here,
                readings.time_us,
                CauseKind::Unreachable,
                rank,
                host,
                &why,
            );
            context.post(Fact::Cause(cause));
            context.post(Fact::Gone(RankSet::of(rank)));
        }
    }

    /// A job that was asked to stop has little time left, so its stall is reported early.
    fn stall_limits(&self, context: &Context) -> Limits {
        let mut limits = *context.limits;
        if self.stop_ahead.is_some() {
            let early = limits.agree.saturating_mul(2).max(Duration::from_secs(1));
            limits.stall_report = limits.stall_report.min(early);
        } else if self.activity.idle_since().is_none() {
            // Start-up takes as long as it takes, and only a finding is worth a word.
            limits.stall_report = Duration::MAX;
        }
        if self.activity.idle_since().is_none() {
            limits.stall_timeout = Duration::MAX;
        }
        if self.exiting.is_on() {
            (limits.stall_report, limits.stall_timeout) = (Duration::MAX, Duration::MAX);
        }
        limits
    }

    fn next_survey(&self, context: &Context) -> Deadline {
        // With no lifeline a rank speaks only for itself, and has nobody to let go first.
        let (place_in_line, world_size) = match context.readings.has_lifeline {
            true => (context.here.rank, context.world_size.unwrap_or(1)),
            false => (0, 1),
        };
        // The others stand by while one asks, and a rank that is exiting would never time them out.
        if context.replica().finished().len() >= world_size || self.exiting.is_on() {
            return Deadline::Never;
        }
        self.surveys.wake_at(
            place_in_line,
            self.activity.since(),
            &self.stall_limits(context),
        )
    }

    fn check_stall(&mut self, context: &mut Context) {
        let (now, limits) = (context.readings.now, self.stall_limits(context));
        if !self.surveys.is_open() && context.has_passed(self.next_survey(context)) {
            let number = self.surveys.start(context.here.clone(), now);
            context.actions.push(Action::StartSurvey(number));
        }
        let Some(mut survey) = self.surveys.conclude(context.replica(), &limits, now) else {
            return;
        };
        let (report, telling) = survey.stall.take().unzip();
        let report = report.map(
            |report| match self.stop_ahead.filter(|_| !survey.is_fatal) {
                Some(stop) => format!("the job is to stop at step {stop}, but {report}"),
                None => report,
            },
        );
        self.findings.take_survey(&survey, report, context);
        // After the report's first line, which scripts match.
        context.actions.extend(telling.map(Action::AskForStacks));
    }

    fn call_roll(&mut self, context: &mut Context) {
        if let Some(due) = &mut self.roll_call
            && self.activity.idle_since().is_some()
        {
            *due = context.after(ABSENCE_IN_TRAINING).min(*due);
        }
        if self
            .roll_call
            .take_if(|due| context.has_passed(*due))
            .is_some()
        {
            let (me, absent) = (context.here.rank, context.absentees());
            if !absent.is_empty() && context.replica().joined().iter().next() == Some(me) {
                let complaint =
                    format!("rank {me} still has no lifeline to {absent}, and goes on trying");
                context.actions.push(Action::SayWhyAbsent(complaint));
            }
        }
    }
}

fn sample_period(context: &Context) -> Duration {
    let (limits, replica) = (context.limits, context.replica());
    let shortest = limits
        .stall_report
        .min(limits.stall_timeout)
        .min(limits.unreachable);
    let longest = match replica.finished().is_empty() && !replica.has_departures() {
        true => SAMPLE_PERIOD,
        false => SAMPLE_PERIOD_ONCE_A_RANK_HAS_LEFT,
    };
    (shortest / 10).clamp(Duration::from_millis(10), longest)
}
