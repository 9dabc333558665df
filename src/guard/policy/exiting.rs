//! A rank whose script has ended, and whose process has not. It is reported once, and never ended.

use std::time::{Duration, Instant};

use super::context::Context;
use super::messages::Action;
use crate::Deadline;

/// The script's last collectives are counted up to this long after they were made.
const COUNTING_LAG: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Exiting {
    since: Option<Instant>,
    is_reported: bool,
}

impl Exiting {
    pub fn begin(&mut self, now: Instant) {
        self.since.get_or_insert(now);
    }

    pub fn is_on(&self) -> bool {
        self.since.is_some()
    }

    /// `advanced` is when this rank last did. Gives when to call it again.
    pub fn check(&mut self, advanced: Option<Instant>, context: &mut Context) -> Deadline {
        // The script has only handed the training to a thread.
        (self.since).take_if(|since| advanced > Some(*since + COUNTING_LAG));
        let is_explained = context.here.is_protected || context.readings.exit_waits_for_jobs;
        let Some(since) = self.since.filter(|_| !self.is_reported && !is_explained) else {
            return Deadline::Never;
        };
        let limits = context.limits;
        let due = Deadline::At(since).plus(limits.finish_report.min(limits.stall_report));
        if !context.has_passed(due) {
            return due;
        }
        self.is_reported = true;
        (context.actions).push(Action::ReportExiting(context.readings.now - since));
        Deadline::Never
    }
}
