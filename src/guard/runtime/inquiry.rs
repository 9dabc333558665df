//! What the guard tells `unhang status` of this rank, and what it learns from asking the job itself.

use std::time::Duration;

use super::executor::Executor;
use super::member::Sampler;
use crate::diagnose::{Item, Kind, Life, Phase, Progress};
use crate::guard::policy::{Diagnosis, Policy, Readings};
use crate::lifeline::CauseKind;
use crate::status::{self, Identity, Roster, Standing, Wanted, processes};
use crate::text::in_seconds;

const CHILDREN_SHOWN: usize = 4;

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
        Some(_) if !can_probe() => {}
        Some(sampler) => prober.push(move || wanted.fill(|| sampler(true).record)),
    }
}

/// A probe needs a thread, and starting one would wait for any that sleeps in the dynamic loader.
pub fn can_probe() -> bool {
    crate::inspect::sleeper_in_loader().is_none()
}

fn exiting() -> Life {
    let children = processes::children(std::process::id()).into_iter();
    let children = children.filter(|&pid| processes::birth(pid).is_some());
    let named = children.map(|pid| format!("process {pid} ({})", processes::name(pid)));
    Life::Exiting {
        children: named.take(CHILDREN_SHOWN).collect(),
    }
}

/// Gives the function that says what keeps this process alive. That may take seconds.
pub fn exit_report(
    policy: &Policy,
    readings: &Readings,
    after: Duration,
) -> impl FnOnce() -> String + use<> {
    let (rank, progress) = (
        policy.rank().clone(),
        standing(policy, readings, None).progress,
    );
    move || {
        let known = vec![Item::Progress(progress), Item::Life(exiting())];
        let report = status::of_this_rank(&rank, known).to_text(false);
        let (rank, after) = (rank.rank, in_seconds(after));
        format!("the script of rank {rank} ended {after} ago, and its process has not: {report}")
    }
}

/// `startup` is where this rank stands at start-up, while that lasts.
pub fn standing(policy: &Policy, readings: &Readings, startup: Option<&Life>) -> Standing {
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
        life: (policy.is_exiting().then(exiting)).or_else(|| startup.cloned()),
        roster: readings.has_lifeline.then(|| Roster {
            joined: replica.joined().clone(),
            finished,
            lost: replica.lost().clone(),
        }),
    }
}

/// It may take seconds, so the guard's thread never calls it.
pub fn examine(with_stacks: bool) -> Diagnosis {
    let Some(status) = status::examine(with_stacks) else {
        let report = with_stacks.then(|| "no stacks: the job cannot be asked".to_owned());
        return Diagnosis {
            report,
            ..Diagnosis::default()
        };
    };
    let finding = status.finding();
    let proof = match finding.kind {
        Kind::Mismatch if finding.proven => Some(CauseKind::Mismatch),
        Kind::Deadlock if finding.proven => Some(CauseKind::Deadlock),
        _ => None,
    };
    let host = finding
        .ranks
        .iter()
        .next()
        .and_then(|rank| status.host_of(rank));
    Diagnosis {
        proof,
        is_absence: finding.kind == Kind::Absent,
        ranks: finding.ranks.clone(),
        host: host.unwrap_or("an unknown host").to_owned(),
        summary: finding.summary.clone(),
        still_for: status.still_for(),
        report: (with_stacks || proof.is_some()).then(|| status.to_text(false)),
    }
}
