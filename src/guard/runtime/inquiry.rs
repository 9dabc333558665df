//! What the guard tells `unhang status` of this rank.

use std::time::Duration;

use super::executor::Executor;
use super::member::Sampler;
use crate::diagnose::{Phase, Progress};
use crate::guard::policy::{Policy, Readings};
use crate::status::{Identity, Roster, Standing, Wanted};

pub fn identity(policy: &Policy, launch: u32, run: Option<u64>) -> Identity {
    Identity {
        rank: policy.rank().rank,
        world_size: policy.rank().world_size.unwrap_or(0),
        launch,
        run: run.map_or(0, |run| (run as u32).max(1)),
    }
}

/// Runs the probe hook for `unhang status`, but not once the engine may be going away.
pub fn probe(
    policy: &Policy,
    readings: &Readings,
    sampler: Option<Sampler>,
    prober: &Executor,
) -> impl Fn(Wanted) {
    move |wanted| match sampler.clone() {
        None => wanted.fill(Vec::new),
        Some(_) if !policy.is_running() || policy.position(readings).is_finished => {}
        Some(sampler) => prober.push(move || wanted.fill(|| sampler(true).record)),
    }
}

pub fn standing(policy: &Policy, readings: &Readings) -> Standing {
    let (here, replica) = (policy.position(readings), policy.replica());
    let phase = match replica.cause() {
        Some(cause) => Phase::Failed(cause.rank, cause.summary()),
        None if here.is_finished => Phase::Finished,
        None => Phase::Running,
    };
    // A goodbye is not heard if the neighbour has left first.
    let mut finished = replica.gone().clone();
    finished.absorb(replica.finished());
    Standing {
        progress: Progress {
            step: here.step,
            collectives: here.collectives,
            label: here.label,
            is_protected: here.is_protected,
            phase,
        },
        idle: Duration::from_millis(here.idle_ms),
        roster: readings.has_lifeline.then(|| Roster {
            joined: replica.joined().clone(),
            finished,
            lost: replica.lost().clone(),
        }),
    }
}
