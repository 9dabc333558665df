//! What follows when a rank's process ends with no goodbye, in this guard or in an earlier one.

use super::context::Context;
use crate::guard::report::cause;
use crate::lifeline::{CauseKind, Fact, RankSet};

/// Blames the rank, unless it only followed. `generation` is the number of the guard that it was in.
pub fn record(generation: u32, rank: u32, host: String, context: &mut Context) {
    let Some(replica) = context.replicas.of_mut(generation) else {
        return;
    };
    let is_explained = replica
        .cause()
        .is_some_and(|cause| !cause.is_symptom || cause.is_undescribed());
    let followers = if is_explained {
        replica.heard()
    } else {
        replica.told()
    };
    let is_settled = replica.told().contains(context.here.rank);
    if !is_settled && !followers.contains(rank) {
        let why = "its process ended without a word (killed, crashed, or _exit)";
        let time_us = context.readings.time_us;
        replica.post(Fact::Cause(cause::of_absent(
            &context.here,
            time_us,
            CauseKind::Lost,
            rank,
            host,
            why,
        )));
    }
    replica.post(Fact::Lost(RankSet::of(rank)));
    replica.post(Fact::Gone(RankSet::of(rank)));
}

/// Carries a late failure in a guard that this rank has finished into the one that it is in now.
///
/// It counts once a process has ended of it. A rank that recovers says goodbye, and it lapses.
pub struct Carry {
    /// The first guard number since this process last failed, and recovered.
    healthy_from: u32,
    mentioned: Option<u32>,
}

impl Carry {
    pub fn new(healthy_from: u32) -> Self {
        Self {
            healthy_from,
            mentioned: None,
        }
    }

    pub fn update(&mut self, context: &mut Context) {
        let (me, earlier) = (
            context.here.rank,
            self.healthy_from..context.replicas.generation(),
        );
        let failed = context
            .replicas
            .others()
            .filter_map(|(generation, replica)| {
                let is_news = earlier.contains(&generation) && replica.finished().contains(me);
                let cause = replica.cause().filter(|_| is_news)?;
                Some((!replica.lost().is_empty(), generation, cause))
            });
        let Some((is_final, generation, cause)) = failed.max() else {
            return;
        };
        if is_final {
            let cause = cause.clone();
            context.post(Fact::Cause(cause));
        } else if !cause.is_symptom && self.mentioned.replace(generation) != Some(generation) {
            // A launcher may leave no time for a word once that rank has gone.
            let summary = cause.summary();
            context.say(format!(
                "rank {me} will stop unless an earlier guard recovers: {summary}"
            ));
        }
    }
}
