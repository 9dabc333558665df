//! What the guard tells `unhang status` of this rank.

use std::time::Duration;

use crate::diagnose::{Phase, Progress};
use crate::guard::policy::{Policy, Readings};
use crate::status::{Identity, Roster, Standing};

pub fn identity(policy: &Policy, launch: u32, run: Option<u64>) -> Identity {
    Identity {
        rank: policy.rank().rank,
        world_size: policy.rank().world_size.unwrap_or(0),
        launch,
        run: run.map_or(0, |run| (run as u32).max(1)),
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
