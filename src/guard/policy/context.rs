//! What each part of the policy is lent while it decides.

use std::time::Duration;

use super::messages::{Action, Readings};
use crate::Deadline;
use crate::guard::config::Limits;
use crate::guard::report::cause;
use crate::lifeline::{Cause, CauseKind, Fact, Position, RankSet, Replica, Replicas};

pub struct Context<'a> {
    pub here: Position,
    pub world_size: Option<u32>,
    pub limits: &'a Limits,
    pub readings: &'a Readings,
    pub replicas: &'a mut Replicas,
    pub actions: &'a mut Vec<Action>,
}

impl Context<'_> {
    pub fn replica(&self) -> &Replica {
        self.replicas.own()
    }

    pub fn post(&mut self, fact: Fact) {
        self.replicas.own_mut().post(fact);
    }

    /// Adds this rank to one of the replica's sets.
    pub fn enrol(&mut self, set: fn(RankSet) -> Fact) {
        self.post(set(RankSet::of(self.here.rank)));
    }

    pub fn say(&mut self, message: String) {
        self.actions.push(Action::Say(message));
    }

    /// A cause that this rank has just found.
    pub fn cause(&self, kind: CauseKind, message: &str) -> Cause {
        cause::at(&self.here, self.readings.time_us, kind, message)
    }

    pub fn after(&self, span: Duration) -> Deadline {
        Deadline::At(self.readings.now).plus(span)
    }

    pub fn has_passed(&self, deadline: Deadline) -> bool {
        deadline <= Deadline::At(self.readings.now)
    }

    /// The ranks that should be on the lifeline, and never were.
    pub fn absentees(&self) -> RankSet {
        let expected = self.world_size.filter(|_| self.readings.has_lifeline);
        RankSet::all(expected.unwrap_or(0)).without(self.replica().joined())
    }
}
