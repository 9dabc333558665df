//! What a rank does about a death that it can explain: its own, or a peer's that another has found.
//!
//! A dying rank stays only to tell the job, and after a crash for the sections that were open.

use std::time::Duration;

use super::announcer::Announcer;
use super::context::Context;
use super::messages::Action;
use crate::guard::report::{cause, death};
use crate::lifeline::{Cause, CauseKind, Death, Fact, LastWords, Obituary, RankSet};
use crate::os::signals::SIGABRT;

/// A rank that is behind the others for less long may simply be on its way.
const LAGGING: Duration = Duration::from_secs(1);

/// How long a rank that has said that it is crashing may take to be gone.
const CORE_DUMP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Deaths {
    /// Once this rank is dying: whether it is of a crash, and who held the exit at that moment.
    own: Option<(bool, RankSet)>,
    /// The rank for whose death the kernel's counts have been asked, and whether they have come.
    counted: Option<(u32, bool)>,
}

fn post(cause: Cause, death: Death, context: &mut Context) {
    context.post(Fact::Obituary(Obituary::new(&cause, None, death)));
    context.post(Fact::Cause(cause));
}

impl Deaths {
    pub fn is_dying(&self) -> bool {
        self.own.is_some()
    }

    /// Of `peers`, those whose holds keep this rank.
    pub fn keepers(&self, peers: RankSet, context: &Context) -> RankSet {
        match &self.own {
            None => peers,
            Some((true, holders)) => peers.among(
                &[holders, context.replica().protected()]
                    .into_iter()
                    .collect(),
            ),
            Some((false, _)) => RankSet::default(),
        }
    }

    /// A launcher names the first rank to end, and kills the rest: that must not be the crashed one.
    pub fn hold_for_a_crash(&self, context: &Context) -> Option<Duration> {
        let replica = context.replica();
        let obituary = replica.obituary().filter(|it| it.worker.is_none())?;
        let rank = replica.cause()?.rank;
        let is_there = replica.joined().contains(rank) && !replica.gone().contains(rank);
        (obituary.death.words()?.is_a_crash() && is_there && !self.is_dying()).then_some(CORE_DUMP)
    }

    /// Whether this rank may yet improve on the cause, so that it has not heard the last of it.
    pub fn is_counting(&self) -> bool {
        self.counted.is_some_and(|(_, has_come)| !has_come)
    }

    /// Says why this rank is about to end, and offers that as the cause.
    pub fn die(&mut self, words: LastWords, announcer: &Announcer, context: &mut Context) {
        let (here, is_crash) = (&context.here, words.is_a_crash());
        let is_its_errors_abort = announcer.has_own_error() && words.signal == SIGABRT;
        self.own = Some((is_crash, context.replica().holders()));
        let death = Death::Signal(Box::new(words));
        let own = death::cause(
            here,
            context.readings.time_us,
            here.rank,
            here.host.clone(),
            &death,
        );
        let is_first = context.replica().cause().is_none_or(|known| {
            known.is_symptom
                && !known.is_undescribed()
                && !announcer.is_settled()
                && !death.is_a_victims()
        });
        if is_first {
            context.say(format!("{}\n{}", own.summary(), own.traceback));
            context.actions.push(Action::WriteErrorFile(own.clone()));
            post(own, death, context);
        } else if !is_its_errors_abort {
            let sentence = death::sentence(&format!("rank {}", own.rank), &death);
            context.say(format!("also, {sentence}\n{}", own.traceback));
        }
    }

    /// Adds what this rank alone may know to a cause that is still open.
    pub fn explain(&mut self, context: &mut Context) {
        let replica = context.replica();
        let Some((known, obituary)) = replica.cause().zip(replica.obituary()) else {
            return;
        };
        match &obituary.death {
            Death::Silent(Some(counts))
                if self.counted.is_none_or(|(rank, _)| rank != known.rank) =>
            {
                self.counted = Some((known.rank, false));
                let counts = counts.clone();
                context.actions.push(Action::CountKills(counts));
            }
            Death::Signal(words) if words.is_watchdog && !self.is_dying() => {
                if let Some(cause) = as_laggard(known, context) {
                    context.post(Fact::Cause(cause));
                }
            }
            _ => {}
        }
    }

    /// Takes the answer to [`Action::CountKills`].
    pub fn take_count(&mut self, found: Option<Death>, context: &mut Context) {
        let Some((rank, _)) = self.counted else {
            return;
        };
        self.counted = Some((rank, true));
        if let Some(death @ Death::OutOfMemory(_)) = found
            && let Some(known) = context.replica().cause().filter(|it| it.rank == rank)
        {
            // Just earlier, so that it takes the place of what was known before.
            let better = Cause {
                time_us: known.time_us.saturating_sub(1),
                message: death::sentence("it", &death),
                ..known.clone()
            };
            post(better, death, context);
        }
    }
}

/// This rank as the one that the watchdog's victim was waiting for. A finding would outrank it.
fn as_laggard(victim: &Cause, context: &Context) -> Option<Cause> {
    let here = &context.here;
    let is_behind = match here.collectives.zip(victim.collectives) {
        Some((own, theirs)) if own != theirs => own < theirs,
        _ => Some(here.step) < victim.step,
    };
    let is_still = Duration::from_millis(here.idle_ms) >= LAGGING;
    (is_behind && is_still).then(|| {
        let message = format!(
            "rank {} on {} had stopped ({}) behind rank {} ({}), which the engine's watchdog then aborted",
            here.rank,
            here.host,
            cause::counts(here.step, here.collectives),
            victim.rank,
            cause::counts(victim.step.unwrap_or(0), victim.collectives),
        );
        Cause {
            is_symptom: true,
            time_us: victim.time_us.saturating_sub(1),
            ..context.cause(CauseKind::Stall, &message)
        }
    })
}
