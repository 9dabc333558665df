//! How long a signal is held back, and how long a rank that got one is left to save.

use std::time::{Duration, Instant};

use super::context::Context;
use crate::Deadline;
use crate::lifeline::{CauseKind, Fact};

/// A launcher signals its ranks one after another, and the first may be dead before the last knows.
const SKEW_ON_ONE_HOST: Duration = Duration::from_millis(20);
const SKEW_BETWEEN_HOSTS: Duration = Duration::from_secs(1);
/// A rank that still advances this long after a signal has not taken it as the end.
const SIGNAL_LAPSES: Duration = Duration::from_secs(30);
/// How long a signal that was let go has to reach the program, before the next may be held.
const REDELIVERY: Duration = Duration::from_millis(200);

/// Sections hold a signal for their limit at most, so that they cannot make a process immortal.
#[derive(Default)]
pub struct SignalHold {
    arrived: Option<Instant>,
    limit: Option<Duration>,
    let_go: Option<Instant>,
}

impl SignalHold {
    /// Gives whether the signal has just begun to wait.
    pub fn update(&mut self, limit: Option<Duration>, is_waiting: bool, now: Instant) -> bool {
        let is_new = is_waiting && self.arrived.is_none();
        self.arrived = self.arrived.or(Some(now)).filter(|_| is_waiting);
        self.limit = limit;
        if self.next_change() <= Deadline::At(now) {
            self.let_go = self.let_go.xor(Some(now));
        }
        is_new && self.is_on()
    }

    pub fn is_on(&self) -> bool {
        self.limit.is_some() && self.let_go.is_none()
    }

    pub fn next_change(&self) -> Deadline {
        let times = self
            .let_go
            .zip(Some(REDELIVERY))
            .or(self.arrived.zip(self.limit));
        times.map_or(Deadline::Never, |(since, span)| {
            Deadline::At(since).plus(span)
        })
    }
}

/// A signal that went to the whole job has each rank save in its own time, and one that is quick
/// must not end the others. The signal that a launcher sends because of a failure earns nothing.
#[derive(Clone, Default)]
pub struct Reprieve {
    signal: Option<(String, Instant)>,
    /// Whether it may only be the launcher's notice of a loss.
    may_be_a_notice: bool,
    until: Option<Deadline>,
}

impl Reprieve {
    pub fn note(&mut self, signal: String, context: &mut Context) {
        // This rank may be dead before it can say more. The other signals are often routine.
        if ["SIGINT", "SIGTERM"].contains(&signal.as_str()) {
            context.enrol(Fact::Signalled);
        }
        if self.until.is_none() {
            (self.signal, self.may_be_a_notice) = (Some((signal, context.readings.now)), false);
        }
    }

    /// Hydra tells every rank of a loss by SIGUSR1. MPICH's handler for it may call the program's.
    pub fn note_for_engine(&mut self, signal: String, context: &mut Context) {
        if self.signal.is_none() {
            self.note(signal, context);
            self.may_be_a_notice = true;
        }
    }

    /// `advanced` is when this rank last did, unless it is on its way to an agreed stop.
    pub fn update(
        &mut self,
        failing_since: Option<Instant>,
        advanced: Option<Instant>,
        context: &mut Context,
    ) {
        self.signal.take_if(|(_, arrived)| {
            self.until.is_none() && advanced > Some(*arrived + SIGNAL_LAPSES)
        });
        let (Some((_, arrived)), Some(cause)) = (&self.signal, context.replica().cause()) else {
            return;
        };
        let failed = failing_since.unwrap_or(context.readings.now);
        // A notice may come just before the loss is proved, or before the engine's error for it.
        if self.may_be_a_notice
            && (cause.kind == CauseKind::Lost || cause.is_symptom)
            && *arrived + SKEW_BETWEEN_HOSTS >= failed
        {
            return;
        }
        let skew = match cause.kind {
            CauseKind::Lost if cause.host == context.here.host => SKEW_ON_ONE_HOST,
            CauseKind::Lost => SKEW_BETWEEN_HOSTS,
            _ => Duration::ZERO,
        };
        let culprit_got_one =
            context.replica().signalled().contains(cause.rank) && cause.rank != context.here.rank;
        let until = Deadline::At(*arrived).plus(context.limits.protect);
        if (*arrived <= failed + skew || culprit_got_one) && !context.has_passed(until) {
            self.until = Some(until);
            context.enrol(Fact::Signalled);
        }
    }

    pub fn until(&self) -> Option<Deadline> {
        self.until
    }

    pub fn signal(&self) -> &str {
        self.signal.as_ref().map_or("", |(name, _)| name)
    }
}
