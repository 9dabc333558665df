//! The guard's states, apart from the threads, sockets and clocks that drive them.
//!
//! It gives `Clean` or `Abort`, never both, and it ends no process unless the job has failed.

use std::time::{Duration, Instant};

use super::limits::Limits;
use crate::Deadline;

/// How long an error that looks like a symptom waits for a better explanation.
const SYMPTOM_WAIT: Duration = Duration::from_millis(200);
/// How long the cause stays open for a rank that has not answered.
const HEARING_WAIT: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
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
pub enum Action {
    Clean,
    ReportSlowClean,
    GiveUpOnClean,
    /// The cause is settled: print it.
    Announce,
    CancelReadAhead,
    Abort,
    /// The trainer never noticed the failure: end the process.
    GraceOver,
    /// End the process, or say that it is late.
    DeadlineOver,
}

/// What this rank knows at the moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub has_cause: bool,
    pub awaits_better_cause: bool,
    pub all_finished: bool,
    pub all_heard: bool,
    pub all_told: bool,
    /// The longest limit among this rank's sections that hold the exit.
    pub held_here: Option<Duration>,
    pub held_elsewhere: Option<Duration>,
    /// Whether an `on_failure` hook has yet to run.
    pub has_save_to_make: bool,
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
    anywhere: Hold,
    is_free: bool,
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

/// `span` after `start`.
pub fn plus(start: Deadline, span: Duration) -> Deadline {
    match start {
        Deadline::At(start) => start
            .checked_add(span)
            .map_or(Deadline::Never, Deadline::At),
        other => other,
    }
}

impl Machine {
    /// The one transition function.
    pub fn on(&mut self, event: Event, view: &View, limits: &Limits, now: Instant) -> Vec<Action> {
        let has_failed = view.has_cause || event == Event::Fail;
        let mut actions = Vec::new();
        self.phase = match (self.phase, event) {
            (Phase::Over, _) | (_, Event::End) => Phase::Over,
            (Phase::Running, _) if has_failed => Phase::Failing(Failing::new(now, true)),
            (Phase::Cleaning { .. }, _) if has_failed => Phase::Failing(Failing::new(now, false)),
            (Phase::Running, Event::Finish) => {
                actions.push(Action::Clean);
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
                    actions.push(Action::ReportSlowClean);
                }
                if waited >= limits.finish_timeout && limits.may_exit {
                    actions.push(Action::GiveUpOnClean);
                }
            }
            Phase::Failing(failing) => failing.on(event, view, limits, now, &mut actions),
            _ => {}
        }
        actions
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

    pub fn has_noticed(&self) -> bool {
        self.failing()
            .is_some_and(|failing| failing.noticed.is_some())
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
        view.held_here
            .filter(|_| failing.here.is_on)
            .max(chance_to_save)
    }

    /// When the process must be gone, if nothing else happens.
    pub fn exit_by(&self, limits: &Limits) -> Deadline {
        self.failing()
            .filter(|_| limits.may_exit)
            .map_or(Deadline::Never, |failing| failing.deadline(limits))
    }

    /// When to tick next.
    pub fn wake_at(&self, limits: &Limits, now: Instant) -> Deadline {
        let times = match &self.phase {
            Phase::Cleaning {
                all_finished: Some(since),
                ..
            } => [limits.finish_report, limits.finish_timeout]
                .map(|span| plus(Deadline::At(*since), span))
                .to_vec(),
            Phase::Failing(failing) => {
                let waits = [SYMPTOM_WAIT, HEARING_WAIT, limits.notice]
                    .map(|span| plus(Deadline::At(failing.since), span));
                let ends = [
                    failing.here.end,
                    failing.anywhere.end,
                    failing.chance_end(limits),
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
            .map(|limit| plus(Deadline::At(since), limit))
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
            anywhere: no_hold,
            is_free: false,
        }
    }

    fn on(
        &mut self,
        event: Event,
        view: &View,
        limits: &Limits,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        if event != Event::Tick {
            self.noticed.get_or_insert(now);
        }
        self.trainer = self.trainer.max(match event {
            Event::Fail | Event::Finish => Trainer::Unwinding,
            Event::Unwound => Trainer::Unwound,
            _ => Trainer::Elsewhere,
        });
        self.here.update(self.since, view.held_here, now);
        self.anywhere
            .update(self.since, view.held_here.max(view.held_elsewhere), now);

        let age = now - self.since;
        let is_late = |failing: &Self| failing.deadline(limits) <= Deadline::At(now);
        let is_agreed = (view.all_heard || age >= HEARING_WAIT)
            && (!view.awaits_better_cause || age >= SYMPTOM_WAIT);
        if self.settled.is_none() && view.has_cause && (is_agreed || is_late(self)) {
            self.settled = Some(now);
            actions.push(Action::Announce);
        }
        let is_settled = self.settled.is_some();
        self.is_free =
            is_settled && !self.anywhere.is_on && (view.all_told || age >= limits.notice);

        // A trainer that is elsewhere may be waiting for data, and the cancel is how it finds out.
        let may_cancel = self.trainer != Trainer::Unwinding || !view.has_save_to_make;
        if is_settled
            && may_cancel
            && !self.here.is_on
            && !std::mem::replace(&mut self.cancelled, true)
        {
            actions.push(Action::CancelReadAhead);
        }
        if self.is_free && self.trainer == Trainer::Unwound && std::mem::take(&mut self.may_abort) {
            actions.push(Action::Abort);
        }
        let is_oblivious = self.noticed.is_none() && self.chance_end(limits) <= Deadline::At(now);
        let end = if is_oblivious && self.is_free && limits.may_exit {
            Some(Action::GraceOver)
        } else {
            is_late(self).then_some(Action::DeadlineOver)
        };
        actions.extend(end.filter(|_| !self.expired));
        self.expired |= end.is_some();
    }

    /// The end of the trainer's time to notice or, once it has, to reach `on_failure`.
    fn chance_end(&self, limits: &Limits) -> Deadline {
        match (self.noticed, self.settled) {
            (Some(noticed), _) => plus(Deadline::At(noticed).max(self.here.end), limits.deadline),
            (None, Some(settled)) => plus(Deadline::At(settled).max(self.here.end), limits.grace),
            (None, None) => Deadline::Never,
        }
    }

    fn deadline(&self, limits: &Limits) -> Deadline {
        let start = match (self.noticed, self.settled) {
            (Some(noticed), _) => Deadline::At(noticed),
            (None, Some(_)) => self.chance_end(limits),
            (None, None) => plus(plus(Deadline::At(self.since), HEARING_WAIT), limits.grace),
        };
        plus(start.max(self.anywhere.end), limits.deadline)
    }
}
