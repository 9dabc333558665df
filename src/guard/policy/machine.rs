//! The guard's phases, and the timeline of a failure.
//!
//! It gives `Clean` or `Abort`, never both, and it ends no process unless the job has failed.

use std::time::{Duration, Instant};

use crate::Deadline;
use crate::guard::config::Limits;

/// How long the cause stays open for a rank that has not answered.
const HEARING_WAIT: Duration = Duration::from_millis(300);
/// The longest that a rank which has not answered holds the exit.
pub const HOLDERS_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// Time has passed, or the view has changed.
    Tick,
    /// The last open guard was left normally.
    Finish,
    /// An error has reached a guard.
    Fail,
    /// The trainer has learnt of the failure, if there is one.
    Notice,
    /// `on_failure` is over, and the trainer waits to run `abort`.
    Unwound,
    /// `clean` succeeded, or the guard was disarmed.
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Clean,
    ReportSlowClean,
    GiveUpOnClean,
    /// The cause is settled: print it.
    Announce,
    CancelReadAhead,
    Abort,
    /// The process would be ended now, but for its signal.
    ReportSpared,
    /// The trainer never noticed the failure: run `on_failure` on another thread.
    SaveForTrainer,
    /// The trainer never noticed the failure: end the process.
    GraceOver,
    /// End the process, or say that it is late.
    DeadlineOver,
}

/// What this rank knows at the moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub has_cause: bool,
    /// How long after the failure the cause waits for a better one.
    pub explanation_wait: Duration,
    pub all_finished: bool,
    pub all_heard: bool,
    pub all_told: bool,
    /// The longest limit among this rank's sections that hold the exit.
    pub held_here: Option<Duration>,
    pub held_elsewhere: Option<Duration>,
    /// Whether an `on_failure` hook has yet to run.
    pub has_save_to_make: bool,
    /// Whether one that another thread may run has yet to, or is running there.
    pub has_stuck_save: bool,
    /// Until when this rank is not ended, as it may be saving after a signal.
    pub spared_until: Option<Deadline>,
}

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    #[default]
    Running,
    Cleaning {
        all_finished: Option<Instant>,
        reported: bool,
    },
    Failing(Failing),
    Over,
}

#[derive(Clone, Copy, Debug)]
struct Failing {
    since: Instant,
    settled: Option<Instant>,
    noticed: Option<Instant>,
    trainer: Trainer,
    may_abort: bool,
    cancelled: bool,
    expired: bool,
    here: Hold,
    elsewhere: Hold,
    is_free: bool,
    explanation_wait: Duration,
    spared_until: Deadline,
    was_spared: bool,
    has_save_to_make: bool,
    saves_for_trainer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trainer {
    Elsewhere,
    Unwinding,
    Unwound,
}

/// A hold on the exit. What follows it counts from its end.
#[derive(Clone, Copy, Debug)]
struct Hold {
    is_on: bool,
    end: Deadline,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    phase: Phase,
}

impl Machine {
    /// The one transition function.
    pub fn on(&mut self, input: Input, view: &View, limits: &Limits, now: Instant) -> Vec<Output> {
        let has_failed = view.has_cause || input == Input::Fail;
        let mut outputs = Vec::new();
        self.phase = match (self.phase, input) {
            (Phase::Over, _) | (_, Input::End) => Phase::Over,
            (Phase::Running, _) if has_failed => Phase::Failing(Failing::new(now, true)),
            (Phase::Cleaning { .. }, _) if has_failed => Phase::Failing(Failing::new(now, false)),
            (Phase::Running, Input::Finish) => {
                outputs.push(Output::Clean);
                Phase::Cleaning {
                    all_finished: None,
                    reported: false,
                }
            }
            (unchanged, _) => unchanged,
        };
        match &mut self.phase {
            Phase::Cleaning {
                all_finished,
                reported,
            } if view.all_finished => {
                let waited = now - *all_finished.get_or_insert(now);
                if waited >= limits.finish_report && !std::mem::replace(reported, true) {
                    outputs.push(Output::ReportSlowClean);
                }
                if waited >= limits.finish_timeout && limits.may_exit {
                    outputs.push(Output::GiveUpOnClean);
                }
            }
            Phase::Failing(failing) => failing.on(input, view, limits, now, &mut outputs),
            _ => {}
        }
        outputs
    }

    /// Leaves a time in which the whole process did not run out of the clock on `clean`.
    pub fn excuse(&mut self, pause: Duration) {
        if let Phase::Cleaning {
            all_finished: Some(since),
            ..
        } = &mut self.phase
        {
            *since += pause;
        }
    }

    fn failing(&self) -> Option<&Failing> {
        if let Phase::Failing(failing) = &self.phase {
            Some(failing)
        } else {
            None
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    pub fn is_failing(&self) -> bool {
        self.failing().is_some()
    }

    pub fn is_cleaning(&self) -> bool {
        matches!(self.phase, Phase::Cleaning { .. })
    }

    pub fn failing_since(&self) -> Option<Instant> {
        self.failing().map(|failing| failing.since)
    }

    pub fn has_noticed(&self) -> bool {
        self.failing()
            .is_some_and(|failing| failing.noticed.is_some())
    }

    /// Whether the trainer is on the failure path, and has yet to run `on_failure`.
    pub fn is_unwinding(&self) -> bool {
        self.failing()
            .is_some_and(|failing| failing.trainer == Trainer::Unwinding)
    }

    pub fn is_held_by_another_rank(&self) -> bool {
        self.failing()
            .is_some_and(|failing| failing.elsewhere.is_on)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    /// Whether the job has failed, and the other ranks still need this one to stay.
    pub fn must_stay(&self) -> bool {
        self.failing().is_some_and(|failing| !failing.is_free)
    }

    /// For how long after the failure this rank asks the others not to exit.
    pub fn hold(&self, view: &View, limits: &Limits, now: Instant) -> Option<Duration> {
        let Some(failing) = self.failing() else {
            return view.held_here;
        };
        let chance_to_save = match failing.chance_end(limits) {
            _ if !view.has_save_to_make || failing.expired => None,
            Deadline::At(end) => (now < end).then(|| end - failing.since),
            _ => Some(
                HEARING_WAIT
                    .saturating_add(limits.grace)
                    .saturating_add(limits.deadline),
            ),
        };
        // Asked for from the start, as the others would go in the moment that the grace ends.
        let stuck_save = failing
            .may_save_for_trainer(view, now)
            .then_some(limits.protect);
        (failing.held_here(view, limits))
            .filter(|_| failing.here.is_on)
            .max(chance_to_save)
            .max(stuck_save)
    }

    /// When the process must be gone, if nothing else happens.
    pub fn exit_by(&self, limits: &Limits) -> Deadline {
        self.failing()
            .filter(|_| limits.may_exit)
            .map_or(Deadline::Never, |failing| {
                failing.deadline(limits).max(failing.spared_until)
            })
    }

    /// When to tick next.
    pub fn wake_at(&self, limits: &Limits, now: Instant) -> Deadline {
        let times = match &self.phase {
            Phase::Cleaning {
                all_finished: Some(since),
                ..
            } => [limits.finish_report, limits.finish_timeout]
                .map(|span| Deadline::At(*since).plus(span))
                .to_vec(),
            Phase::Failing(failing) => {
                let waits = [failing.explanation_wait, HEARING_WAIT, HOLDERS_WAIT]
                    .map(|span| Deadline::At(failing.since).plus(span));
                let ends = [
                    failing.notice_end(limits),
                    failing.spared_until,
                    failing.here.end,
                    failing.elsewhere.end,
                    failing.chance_end(limits),
                    failing.grace_end(limits),
                    failing.deadline(limits),
                ];
                [&waits[..], &ends].concat()
            }
            _ => Vec::new(),
        };
        times
            .into_iter()
            .filter(|&time| time > Deadline::At(now))
            .min()
            .unwrap_or(Deadline::Never)
    }
}

impl Hold {
    fn update(&mut self, since: Instant, limit: Option<Duration>, now: Instant) {
        let end = limit
            .map(|limit| Deadline::At(since).plus(limit))
            .filter(|&end| end > Deadline::At(now));
        self.end = end.unwrap_or(self.end.min(Deadline::At(now)));
        self.is_on = end.is_some();
    }
}

impl Failing {
    fn new(since: Instant, may_abort: bool) -> Self {
        let no_hold = Hold {
            is_on: false,
            end: Deadline::At(since),
        };
        Self {
            since,
            settled: None,
            noticed: None,
            trainer: Trainer::Elsewhere,
            may_abort,
            cancelled: false,
            expired: false,
            here: no_hold,
            elsewhere: no_hold,
            is_free: false,
            explanation_wait: Duration::ZERO,
            spared_until: Deadline::Now,
            was_spared: false,
            has_save_to_make: false,
            saves_for_trainer: false,
        }
    }

    fn on(
        &mut self,
        input: Input,
        view: &View,
        limits: &Limits,
        now: Instant,
        outputs: &mut Vec<Output>,
    ) {
        if input != Input::Tick {
            self.noticed.get_or_insert(now);
        }
        self.trainer = self.trainer.max(match input {
            Input::Fail | Input::Finish => Trainer::Unwinding,
            Input::Unwound => Trainer::Unwound,
            _ => Trainer::Elsewhere,
        });
        self.here
            .update(self.since, self.held_here(view, limits), now);
        if self.may_save_for_trainer(view, now) && self.chance_end(limits) <= Deadline::At(now) {
            self.saves_for_trainer = true;
            self.here
                .update(self.since, self.held_here(view, limits), now);
            outputs.push(Output::SaveForTrainer);
        }
        self.elsewhere.update(self.since, view.held_elsewhere, now);

        self.explanation_wait = view.explanation_wait;
        self.has_save_to_make = view.has_save_to_make;
        self.spared_until = view.spared_until.unwrap_or(Deadline::Now);

        let age = now - self.since;
        let is_late = |failing: &Self| failing.deadline(limits) <= Deadline::At(now);
        let is_agreed = (view.all_heard || age >= HEARING_WAIT) && age >= view.explanation_wait;
        if self.settled.is_none() && view.has_cause && (is_agreed || is_late(self)) {
            self.settled = Some(now);
            outputs.push(Output::Announce);
        }
        let is_settled = self.settled.is_some();
        self.is_free = is_settled
            && !self.here.is_on
            && !self.elsewhere.is_on
            && (view.all_told || self.notice_end(limits) <= Deadline::At(now));

        // A trainer that is elsewhere may be waiting for data, and the cancel is how it finds out.
        let may_cancel = self.trainer != Trainer::Unwinding || !view.has_save_to_make;
        if is_settled
            && may_cancel
            && !self.here.is_on
            && !std::mem::replace(&mut self.cancelled, true)
        {
            outputs.push(Output::CancelReadAhead);
        }
        if self.is_free && self.trainer == Trainer::Unwound && std::mem::take(&mut self.may_abort) {
            outputs.push(Output::Abort);
        }
        let is_oblivious = self.noticed.is_none() && self.grace_end(limits) <= Deadline::At(now);
        let end = if is_oblivious && self.is_free && limits.may_exit {
            Some(Output::GraceOver)
        } else {
            is_late(self).then_some(Output::DeadlineOver)
        };
        match end.filter(|_| !self.expired) {
            Some(_) if self.spared_until > Deadline::At(now) => {
                let is_news = !std::mem::replace(&mut self.was_spared, true);
                outputs.extend(is_news.then_some(Output::ReportSpared));
            }
            Some(end) => {
                outputs.push(end);
                self.expired = true;
            }
            None => {}
        }
    }

    /// A rank that got a signal may be saving already.
    fn may_save_for_trainer(&self, view: &View, now: Instant) -> bool {
        view.has_stuck_save
            && self.noticed.is_none()
            && !(self.saves_for_trainer || self.expired)
            && view.spared_until <= Some(Deadline::At(now))
    }

    fn held_here(&self, view: &View, limits: &Limits) -> Option<Duration> {
        let is_saving = self.saves_for_trainer && view.has_stuck_save;
        view.held_here.max(is_saving.then_some(limits.protect))
    }

    /// When to stop waiting for the others to print. A cause that settles late still gets a moment.
    fn notice_end(&self, limits: &Limits) -> Deadline {
        let settled = self.settled.map_or(Deadline::Never, Deadline::At);
        let moment = settled.plus(limits.notice.min(HEARING_WAIT));
        Deadline::At(self.since).plus(limits.notice).max(moment)
    }

    /// The end of the trainer's time to notice or, once it has, to reach `on_failure`.
    fn chance_end(&self, limits: &Limits) -> Deadline {
        match (self.noticed, self.settled) {
            (Some(noticed), _) => Deadline::At(noticed)
                .max(self.here.end)
                .plus(limits.deadline),
            (None, Some(settled)) => Deadline::At(settled).max(self.here.end).plus(limits.grace),
            (None, None) => Deadline::Never,
        }
    }

    /// When a trainer that has not noticed is ended. A held abort gets its head start again, as a
    /// launcher that sees an exit first kills the other ranks, and gives that as the job's status.
    fn grace_end(&self, limits: &Limits) -> Deadline {
        let chance_end = self.chance_end(limits);
        if !limits.abort_ends_job {
            return chance_end;
        }
        let own_hold = if self.has_save_to_make {
            chance_end
        } else {
            self.here.end
        };
        let holds_end = own_hold.max(self.elsewhere.end);
        chance_end.max(holds_end.plus(limits.grace.min(limits.deadline)))
    }

    fn deadline(&self, limits: &Limits) -> Deadline {
        let start = match (self.noticed, self.settled) {
            (Some(noticed), _) => Deadline::At(noticed),
            (None, Some(_)) => self.chance_end(limits),
            (None, None) => Deadline::At(self.since)
                .plus(HEARING_WAIT)
                .plus(limits.grace),
        };
        start
            .max(self.here.end)
            .max(self.elsewhere.end)
            .plus(limits.deadline)
    }
}
