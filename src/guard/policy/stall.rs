//! Finds out whether any rank still advances, and says where they all are if none does.
//!
//! A healthy job sends nothing. An idle rank asks the others, and low ranks ask first, so that one
//! survey serves all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::Deadline;
use crate::guard::config::Limits;
use crate::guard::report::in_seconds;
use crate::guard::report::whereabouts::describe;
use crate::lifeline::{Position, RankSet, Replica};

/// When this rank last advanced, to within one sample.
pub struct Activity {
    counts: (u64, u64),
    since: Instant,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self {
            counts: (0, 0),
            since: now,
        }
    }

    pub fn sample(&mut self, step: u64, collectives: Option<u64>, now: Instant) {
        let counts = (step, collectives.unwrap_or(0));
        if counts != self.counts {
            *self = Self { counts, since: now };
        }
    }

    /// Leaves out a time in which the whole process did not run.
    pub fn excuse(&mut self, pause: Duration, now: Instant) {
        self.since = now.min(self.since + pause);
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    /// `None` until it has advanced at all.
    pub fn idle_since(&self) -> Option<Instant> {
        (self.counts != (0, 0)).then_some(self.since)
    }

    pub fn idle(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.since)
    }
}

pub struct Stall {
    pub report: String,
    /// The ranks whose stacks would tell the most.
    pub telling: RankSet,
    pub is_fatal: bool,
}

#[derive(Default)]
pub struct Surveys {
    number: u32,
    open: Option<(Instant, BTreeMap<u32, Position>)>,
    not_before: Option<Deadline>,
    /// The sum of all counts when the stall was reported.
    reported: Option<u64>,
}

fn threshold(limits: &Limits) -> Duration {
    limits.stall_report.min(limits.stall_timeout)
}

fn patience(limits: &Limits) -> Duration {
    (threshold(limits) / 2).clamp(Duration::from_millis(500), Duration::from_secs(2))
}

/// How long a rank stays idle before it asks.
fn turn(rank: u32, limits: &Limits) -> Duration {
    threshold(limits).saturating_add((patience(limits) * 2).mul_f64(f64::from(rank + 1).log2()))
}

impl Surveys {
    pub fn wake_at(&self, rank: u32, idle_since: Option<Instant>, limits: &Limits) -> Deadline {
        match (&self.open, idle_since) {
            (Some((opened, _)), _) => Deadline::At(*opened).plus(patience(limits)),
            (None, Some(since)) => Deadline::At(since)
                .plus(turn(rank, limits))
                .max(self.not_before.unwrap_or(Deadline::Now)),
            (None, None) => Deadline::Never,
        }
    }

    /// Forgets what has been reported, and when to ask next.
    pub fn start_over(&mut self) {
        (self.not_before, self.reported) = (None, None);
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Starts a survey, and gives its number.
    pub fn start(&mut self, here: Position, now: Instant) -> u32 {
        self.number = self.number.wrapping_add(1);
        self.open = Some((now, BTreeMap::from([(here.rank, here)])));
        self.number
    }

    /// Another rank is asking, so this one need not.
    pub fn stand_by(&mut self, rank: u32, origin: u32, limits: &Limits, now: Instant) {
        self.not_before =
            Some(Deadline::At(now).plus(turn(rank, limits).saturating_add(patience(limits) * 2)));
        if origin < rank {
            self.open = None;
        }
    }

    pub fn take_answers(&mut self, number: u32, positions: Vec<Position>) {
        if let Some((_, answers)) = self.open.as_mut().filter(|_| number == self.number) {
            answers.extend(
                positions
                    .into_iter()
                    .map(|position| (position.rank, position)),
            );
        }
    }

    /// Closes the survey if all have answered or its time is up, and gives a stall that is news.
    pub fn conclude(&mut self, replica: &Replica, limits: &Limits, now: Instant) -> Option<Stall> {
        let expected = replica.joined().without(replica.gone()).len() as usize;
        let (_, answers) = self.open.take_if(|(opened, answers)| {
            answers.len() >= expected || now - *opened >= patience(limits)
        })?;
        let idle = Duration::from_millis(answers.values().map(|position| position.idle_ms).min()?);
        // A checkpoint is expected to be slow, so it gets its own limit on top.
        let is_protected = answers.values().any(|position| position.is_protected);
        let timeout = limits.stall_timeout.saturating_add(if is_protected {
            limits.protect
        } else {
            Duration::ZERO
        });
        let next = [limits.stall_report, timeout]
            .into_iter()
            .filter_map(|limit| limit.checked_sub(idle))
            .fold(threshold(limits), Duration::min);
        self.not_before = Some(Deadline::At(now).plus(next + Duration::from_millis(10)));

        let total = answers.values().fold(0u64, |sum, at| {
            sum.wrapping_add(at.step)
                .wrapping_add(at.collectives.unwrap_or(0))
        });
        let is_fatal = idle >= timeout;
        if !is_fatal && (idle < limits.stall_report || self.reported.replace(total) == Some(total))
        {
            return None;
        }
        let (whereabouts, telling) = describe(&answers, replica);
        let limit = if is_fatal { " (stall_timeout)" } else { "" };
        Some(Stall {
            report: format!(
                "no rank has advanced for {}{limit}: {whereabouts}",
                in_seconds(idle)
            ),
            telling,
            is_fatal,
        })
    }
}
