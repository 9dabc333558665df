//! Finds out whether any rank still advances, and says where they all are if none does.
//!
//! A job that advances sends nothing. An idle rank asks the others, and low ranks ask first, so that one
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
    longest_pause: Duration,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self {
            counts: (0, 0),
            since: now,
            longest_pause: Duration::ZERO,
        }
    }

    /// Gives whether it has advanced.
    pub fn sample(&mut self, step: u64, collectives: Option<u64>, now: Instant) -> bool {
        let counts = (step, collectives.unwrap_or(0));
        let has_advanced = counts != self.counts;
        if has_advanced {
            let pause = self
                .idle_since()
                .map_or(Duration::ZERO, |since| now - since);
            *self = Self {
                counts,
                since: now,
                longest_pause: self.longest_pause.max(pause),
            };
        }
        has_advanced
    }

    /// The longest that it has come back from, once it had begun.
    pub fn longest_pause(&self) -> Duration {
        self.longest_pause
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

/// What the ranks have answered.
pub struct Survey {
    /// How long ago any of them last advanced.
    pub idle: Duration,
    /// The sum of all counts.
    pub total: u64,
    pub is_protected: bool,
    /// Whether the stall timeout has passed.
    pub is_fatal: bool,
    /// A stall that is news: its report, and the ranks whose stacks would tell the most.
    pub stall: Option<(String, RankSet)>,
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
    limits
        .stall_report
        .min(limits.stall_timeout)
        .min(limits.first_look())
}

fn patience(limits: &Limits) -> Duration {
    (threshold(limits) / 2).clamp(Duration::from_millis(500), Duration::from_secs(2))
}

/// How long a rank stays idle before it asks.
fn turn(rank: u32, limits: &Limits) -> Duration {
    threshold(limits).saturating_add((patience(limits) * 2).mul_f64(f64::from(rank + 1).log2()))
}

impl Surveys {
    pub fn wake_at(&self, rank: u32, idle_since: Instant, limits: &Limits) -> Deadline {
        match &self.open {
            Some((opened, _)) => Deadline::At(*opened).plus(patience(limits)),
            None => Deadline::At(idle_since)
                .plus(turn(rank, limits))
                .max(self.not_before.unwrap_or(Deadline::Now)),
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

    /// Closes the survey if all have answered or its time is up.
    pub fn conclude(&mut self, replica: &Replica, limits: &Limits, now: Instant) -> Option<Survey> {
        let expected = replica.present().len() as usize;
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
        let next = [limits.stall_report, timeout, limits.first_look()]
            .into_iter()
            .filter_map(|limit| limit.checked_sub(idle))
            .fold(threshold(limits), Duration::min);
        self.not_before = Some(Deadline::At(now).plus(next + Duration::from_millis(10)));

        let total = answers.values().fold(0u64, |sum, at| {
            sum.wrapping_add(at.step)
                .wrapping_add(at.collectives.unwrap_or(0))
        });
        let is_fatal = idle >= timeout;
        let is_news = is_fatal
            || (idle >= limits.stall_report && self.reported.replace(total) != Some(total));
        let stall = is_news.then(|| {
            let (whereabouts, telling) = describe(&answers, replica);
            let (span, limit) = (
                in_seconds(idle),
                if is_fatal { " (stall_timeout)" } else { "" },
            );
            (
                format!("no rank has advanced for {span}{limit}: {whereabouts}"),
                telling,
            )
        });
        Some(Survey {
            idle,
            total,
            is_protected,
            is_fatal,
            stall,
        })
    }
}
