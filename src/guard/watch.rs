//! What the guard's own thread does in each turn: serve the lifeline, and look for lost ranks,
//! stalls and uneven input.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::lane::Lane;
use super::limits::in_seconds;
use super::machine::{Event, plus};
use super::options::Probe;
use super::stall::{Activity, Surveys};
use super::state::State;
use super::{STEPS, cause};
use crate::lifeline::{Cause, CauseKind, Fact, Lifeline, News, RankSet};
use crate::os::poll::{Poll, Waker};
use crate::{Deadline, Error, Status};

/// How long a rank must be seen waiting for a finished one before that counts as proof.
const UNEVEN_PROOF: Duration = Duration::from_secs(3);
const SAMPLES_ONCE_A_RANK_HAS_FINISHED: Duration = Duration::from_millis(500);
/// Ranks may start a minute apart, so only a longer absence is worth a word.
const ABSENCE_WORTH_A_WORD: Duration = Duration::from_secs(120);
const LONGEST_HICCUP: Duration = Duration::from_millis(100);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

type TimedProbe = (Probe, Instant);

pub struct Watch {
    pub activity: Activity,
    pub probe: Probe,
    pub prober: Lane,
    /// When to say which ranks have not joined.
    pub roll_call: Deadline,
    /// When to close the lifeline, whether or not each goodbye has been taken.
    leave_by: Deadline,
    probes: (Sender<TimedProbe>, Receiver<TimedProbe>),
    probe_unchanged_since: Instant,
    last_sample: Instant,
    /// When the next turn is due at the latest.
    due: Deadline,
    surveys: Surveys,
}

impl Watch {
    pub fn new(waker: &Arc<Waker>) -> Self {
        let now = Instant::now();
        Self {
            activity: Activity::new(now),
            probe: Probe::default(),
            prober: Lane::new("unhang-probe", waker),
            roll_call: Deadline::Never,
            leave_by: Deadline::Never,
            probes: channel(),
            probe_unchanged_since: now,
            last_sample: now,
            due: Deadline::Never,
            surveys: Surveys::default(),
        }
    }

    pub fn expect_ranks(&mut self) {
        self.roll_call = Deadline::after(ABSENCE_WORTH_A_WORD);
    }
}

impl State {
    /// One turn. It fills `poll` for the next wait, and gives that wait's end.
    pub fn turn(&mut self, poll: &mut Poll) -> Deadline {
        let now = Instant::now();
        // A job that the scheduler suspended has not stalled.
        if let Deadline::At(due) = self.watch.due
            && now > due + LONGEST_HICCUP
        {
            self.watch.activity.excuse(now - due, now);
            self.machine.excuse(now - due);
        }
        self.watch
            .activity
            .sample(STEPS.get().count(), self.watch.probe.collectives, now);
        self.serve_lifeline(poll, now);
        let is_healthy = !self.machine.is_over() && self.board.own().cause().is_none();
        let next_check = if is_healthy {
            self.check_health(now)
        } else {
            Deadline::Never
        };
        self.watch.due = next_check.max(Deadline::At(now));
        self.drive(Event::Tick);
        poll.clear();
        let lifeline = self
            .connection
            .lifeline
            .as_ref()
            .and_then(|lifeline| lifeline.watch(poll));
        lifeline
            .map_or(Deadline::Never, Deadline::At)
            .min(next_check)
            .min(self.wake_at(now))
            .min(self.watch.leave_by)
    }

    /// Starts to say goodbye. The lifeline is closed soon after.
    pub fn leave_lifeline(&mut self) {
        if let Some(lifeline) = self
            .connection
            .lifeline
            .as_mut()
            .filter(|_| self.watch.leave_by == Deadline::Never)
        {
            lifeline.leave();
            self.watch.leave_by = Deadline::after(GOODBYE_PATIENCE);
            self.connection.withdraw();
        }
    }

    /// Says why there is no lifeline, and goes on without one.
    pub fn work_locally(&mut self, why: Error) {
        let kind = if why.status() == Status::Invalid {
            "error: "
        } else {
            ""
        };
        let why = Error::new(why.status(), crate::text::one_line(why.message()));
        self.reporter.say(&format!(
            "{kind}rank {} has no lifeline, so it cannot tell or hear the other ranks: {why}",
            self.rank.rank
        ));
        self.connection.trouble = Some(why);
        self.leave_lifeline();
    }

    fn serve_lifeline(&mut self, poll: &Poll, now: Instant) {
        if let Err(why) = self.connection.take_findings() {
            self.work_locally(why);
        }
        let Some(lifeline) = &mut self.connection.lifeline else {
            return;
        };
        for news in lifeline.advance(poll, &mut self.board) {
            self.take_news(news, now);
        }
        if self.watch.leave_by == Deadline::Never {
            match self.board.own().conflict().map(str::to_owned) {
                Some(conflict) => self.work_locally(Error::invalid(conflict)),
                None => self.connection.look_up(),
            }
        }
        if self
            .connection
            .lifeline
            .as_ref()
            .is_some_and(Lifeline::has_left)
            || self.watch.leave_by.has_passed()
        {
            (self.connection.lifeline, self.watch.leave_by) = (None, Deadline::Never);
        }
    }

    fn take_news(&mut self, news: News, now: Instant) {
        let here = self.position(now);
        match news {
            News::Wanted(ranks) => self.connection.want(ranks),
            // After its goodbye a rank judges nobody.
            _ if self.watch.leave_by != Deadline::Never => {}
            News::Lost { rank, host, .. } => {
                // One that knew of a real cause, or had printed any, only followed.
                let is_explained = self
                    .board
                    .own()
                    .cause()
                    .is_some_and(|cause| !cause.is_symptom);
                let followers = if is_explained {
                    self.board.own().heard()
                } else {
                    self.board.own().told()
                };
                if self.cause.is_none() && !followers.contains(rank) {
                    let why = "its process ended without a word (killed, crashed, or _exit)";
                    self.board.own_mut().post(Fact::Cause(cause::of_absent(
                        &here,
                        CauseKind::Lost,
                        rank,
                        host,
                        why,
                    )));
                }
                self.board.own_mut().post(Fact::Gone(RankSet::of(rank)));
            }
            News::EndedUnseen(rank, host) => {
                self.reporter.say(&format!("rank {rank} on {host} ended while the lifeline was down, and may have finished or failed"));
            }
            News::Unreachable(rank, host) => {
                let limit = in_seconds(self.limits.unreachable);
                self.reporter.say(&format!("rank {} has not reached rank {rank} on {host} for {limit}; the job goes on while its steps do", here.rank));
            }
            News::Survey { origin, number } => {
                self.watch
                    .surveys
                    .stand_by(here.rank, origin, &self.limits, now);
                self.with_lifeline(|lifeline| lifeline.answer_survey(origin, number, vec![here]));
            }
            News::Positions { number, positions } => {
                self.watch.surveys.take_answers(number, positions)
            }
            News::ShowStacks => self.show_stacks(),
        }
    }

    fn with_lifeline(&mut self, body: impl FnOnce(&mut Lifeline)) {
        self.connection.lifeline.as_mut().map(body);
    }

    fn show_stacks(&self) {
        if self.hook(|member| &member.print_stacks).is_some() {
            self.reporter
                .say(&format!("the stacks of rank {}:", self.rank.rank));
            self.print_stacks();
        }
    }

    /// Gives the time of the next check.
    fn check_health(&mut self, now: Instant) -> Deadline {
        let found = [
            self.check_uneven(now),
            self.check_unreachable(now),
            self.check_stall(now),
        ];
        found.into_iter().flatten().for_each(|cause| {
            let absent = (cause.kind == CauseKind::Unreachable).then_some(cause.rank);
            self.board.own_mut().post(Fact::Cause(cause));
            self.board
                .own_mut()
                .post(Fact::Gone(absent.into_iter().collect()));
        });
        self.call_roll();
        let period = self.sample_period();
        if now - self.watch.last_sample >= period {
            self.watch.last_sample = now;
            self.start_probe();
        }
        plus(Deadline::At(self.watch.last_sample), period)
            .min(self.next_survey())
            .min(self.watch.roll_call)
    }

    fn sample_period(&self) -> Duration {
        let shortest = self
            .limits
            .stall_report
            .min(self.limits.stall_timeout)
            .min(self.limits.unreachable);
        let longest = if self.board.own().finished().is_empty() {
            Duration::from_secs(5)
        } else {
            SAMPLES_ONCE_A_RANK_HAS_FINISHED
        };
        (shortest / 10).clamp(Duration::from_millis(10), longest)
    }

    fn start_probe(&self) {
        if let Some(probe) = self
            .hook(|member| &member.probe)
            .filter(|_| self.machine.is_running() && self.watch.prober.is_idle())
        {
            let results = self.watch.probes.0.clone();
            self.watch
                .prober
                .push(move || _ = results.send((probe(), Instant::now())));
        }
    }

    fn check_uneven(&mut self, now: Instant) -> Option<Cause> {
        let (probe, taken) = self
            .watch
            .probes
            .1
            .try_iter()
            .last()
            .filter(|_| self.machine.is_running())?;
        if std::mem::replace(&mut self.watch.probe, probe) != probe {
            self.watch.probe_unchanged_since = taken;
            self.watch
                .activity
                .sample(STEPS.get().count(), probe.collectives, now);
        }
        let finished = self.board.own().finisher()?;
        let is_proof = self.board.own().finished().contains(probe.waiting_for?)
            && probe.collectives? > finished.collectives?
            && taken - self.watch.probe_unchanged_since >= UNEVEN_PROOF;
        is_proof.then(|| {
            cause::as_uneven(
                cause::at(&self.position(now), CauseKind::Uneven, ""),
                finished,
            )
        })
    }

    fn check_unreachable(&self, now: Instant) -> Option<Cause> {
        let absent = self.connection.lifeline.as_ref()?.unreachable()?;
        let have_steps_stopped = now - self.watch.activity.idle_since()? >= self.limits.unreachable;
        (have_steps_stopped && self.machine.is_running() && self.sections.is_empty()).then(|| {
            let why = format!(
                "its host has not answered for {}, and the steps have stopped",
                in_seconds(self.limits.unreachable)
            );
            cause::of_absent(
                &self.position(now),
                CauseKind::Unreachable,
                absent.rank,
                absent.host.clone(),
                &why,
            )
        })
    }

    fn next_survey(&self) -> Deadline {
        // With no lifeline a rank speaks only for itself, and has nobody to let go first.
        let (place_in_line, world_size) = match self.connection.lifeline {
            Some(_) => (self.rank.rank, self.rank.world_size.unwrap_or(1)),
            None => (0, 1),
        };
        if self.board.own().finished().len() >= world_size {
            return Deadline::Never;
        }
        self.watch
            .surveys
            .wake_at(place_in_line, &self.watch.activity, &self.limits)
    }

    fn check_stall(&mut self, now: Instant) -> Option<Cause> {
        if !self.watch.surveys.is_open() && self.next_survey() <= Deadline::At(now) {
            let number = self.watch.surveys.start(self.position(now), now);
            self.with_lifeline(|lifeline| lifeline.start_survey(number));
        }
        let stall = self
            .watch
            .surveys
            .conclude(self.board.own(), &self.limits, now)?;
        if !stall.is_fatal {
            self.reporter.say(&stall.report);
        }
        if stall.telling.contains(self.rank.rank) {
            self.show_stacks();
        }
        self.with_lifeline(|lifeline| lifeline.ask_for_stacks(stall.telling));
        stall
            .is_fatal
            .then(|| cause::at(&self.position(now), CauseKind::Stall, &stall.report))
    }

    fn call_roll(&mut self) {
        if !self.watch.roll_call.has_passed() {
            return;
        }
        self.watch.roll_call = Deadline::Never;
        let absent =
            RankSet::all(self.rank.world_size.unwrap_or(0)).without(self.board.own().joined());
        if self.connection.lifeline.is_some()
            && !absent.is_empty()
            && self.board.own().joined().iter().next() == Some(self.rank.rank)
        {
            let why = self.connection.trouble.as_ref().map_or(
                "check UNHANG_INTERFACE, UNHANG_PORTS and the firewall",
                Error::message,
            );
            self.reporter.say(&format!(
                "rank {} still has no lifeline to {absent}, and goes on trying; {why}",
                self.rank.rank
            ));
        }
    }
}
