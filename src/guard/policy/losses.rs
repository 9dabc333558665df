//! What follows when a rank's process ends with no goodbye, in this guard or in an earlier one.

use super::context::Context;
use crate::guard::report::death;
use crate::lifeline::{Death, Fact, Obituary, RankSet};

/// Blames the rank, unless it only followed. `generation` is the number of the guard that it was in.
pub fn record(generation: u32, rank: u32, host: String, death: Death, context: &mut Context) {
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
    let has_said_so = replica.obituary().is_some_and(|it| it.worker.is_none())
        && replica.cause().is_some_and(|it| it.rank == rank);
    let is_victim = death.is_a_victims() && replica.cause().is_some();
    // The launcher may have acted on this very death, before any rank had found it.
    let by_launcher = replica
        .obituary()
        .filter(|it| it.death.is_launchers_doing())
        .and(replica.cause())
        .map(|it| it.time_us);
    if (!is_settled || by_launcher.is_some())
        && !followers.contains(rank)
        && !has_said_so
        && !is_victim
    {
        let mut cause = death::cause(&context.here, context.readings.time_us, rank, host, &death);
        cause.time_us =
            by_launcher.map_or(cause.time_us, |it| cause.time_us.min(it.saturating_sub(1)));
        replica.post(Fact::Obituary(Obituary::new(&cause, None, death)));
        replica.post(Fact::Cause(cause));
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
            let earlier = context.replicas.of(generation);
            let (cause, obituary) = (cause.clone(), earlier.and_then(|it| it.obituary().cloned()));
            obituary
                .into_iter()
                .for_each(|it| context.post(Fact::Obituary(it)));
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
