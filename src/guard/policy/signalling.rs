//! How long a signal is held back, and how long a rank that got one is left to save.

use std::time::{Duration, Instant};

use super::context::Context;
use crate::Deadline;
use crate::lifeline::{CauseKind, Fact};

/// A launcher signals its ranks one after another, and the first may be dead before the last knows.
const SIGNAL_SKEW: Duration = Duration::from_millis(20);

/// Sections hold a signal for their limit at most, so that they cannot make a process immortal.
#[derive(Default)]
pub struct SignalHold {
    arrived: Option<Instant>,
    limit: Option<Duration>,
    /// Until the sections have ended, so that the signal is not caught again on its way.
    is_spent: bool,
}

impl SignalHold {
    /// Gives whether the signal has just begun to wait.
    pub fn update(&mut self, limit: Option<Duration>, is_waiting: bool, now: Instant) -> bool {
        let is_new = is_waiting && self.arrived.is_none();
        self.arrived = self.arrived.or(Some(now)).filter(|_| is_waiting);
        self.limit = limit;
        self.is_spent = limit.is_some() && (self.is_spent || self.end() <= Deadline::At(now));
        is_new && self.is_on()
    }

    pub fn is_on(&self) -> bool {
        self.limit.is_some() && !self.is_spent
    }

    pub fn end(&self) -> Deadline {
        let times = self.arrived.zip(self.limit);
        times.map_or(Deadline::Never, |(arrived, limit)| {
            Deadline::At(arrived).plus(limit)
        })
    }
}

/// A signal that went to the whole job has each rank save in its own time, and one that is quick
/// must not end the others. The signal that a launcher sends because of a failure earns nothing.
#[derive(Default)]
pub struct Reprieve {
    signal: Option<(String, Instant)>,
    until: Option<Deadline>,
}

impl Reprieve {
    pub fn note(&mut self, signal: String, context: &mut Context) {
        context.enrol(Fact::Signalled);
        if self.until.is_none() {
            self.signal = Some((signal, context.readings.now));
        }
    }

    pub fn update(&mut self, failing_since: Option<Instant>, context: &Context) {
        let (Some((_, arrived)), Some(cause)) = (&self.signal, context.replica().cause()) else {
            return;
        };
        let failed = failing_since.unwrap_or(context.readings.now);
        let skew = SIGNAL_SKEW * u32::from(cause.kind == CauseKind::Lost);
        let culprit_got_one =
            context.replica().signalled().contains(cause.rank) && cause.rank != context.here.rank;
        let until = Deadline::At(*arrived).plus(context.limits.protect);
        if (*arrived <= failed + skew || culprit_got_one) && !context.has_passed(until) {
            self.until = Some(until);
        }
    }

    pub fn until(&self) -> Option<Deadline> {
        self.until
    }

    pub fn signal(&self) -> &str {
        self.signal.as_ref().map_or("", |(name, _)| name)
    }
}
