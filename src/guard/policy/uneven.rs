//! The test for uneven input: a rank waits for a collective that a member will never call.
//!
//! Counts are compared within one group. A call that is only queued has been made.

use crate::guard::config::{Group, Sample};
use crate::lifeline::{Position, Replica};

/// The member that left one of this rank's groups before the collective that `needed` numbers.
fn short_member<'a>(
    sample: &Sample,
    replica: &'a Replica,
    needed: fn(&Group) -> u64,
) -> Option<&'a Position> {
    sample.groups.iter().find_map(|group| {
        let departure = replica.departure(&group.name)?;
        (needed(group) > departure.entered).then_some(&departure.position)
    })
}

/// Whether this rank has entered a collective that some member never will.
pub fn is_suspected(sample: &Sample, replica: &Replica) -> bool {
    short_member(sample, replica, |group| group.entered).is_some()
}

/// Whether `rank` has finished, with no error to tell of, short of a collective that this one entered.
pub fn is_proven_of(rank: u32, sample: &Sample, replica: &Replica) -> bool {
    let short = short_member(sample, replica, |group| group.entered);
    short.is_some_and(|it| it.rank == rank) && replica.finished().contains(rank)
}

/// The rank for which this one is blocked in vain.
pub fn awaited_in_vain<'a>(sample: &Sample, replica: &'a Replica) -> Option<&'a Position> {
    short_member(sample, replica, |group| group.awaited).or_else(|| {
        // A probe without groups vouches for the wait itself.
        let finisher = replica.finisher()?;
        let is_proof = replica.finished().contains(sample.probe.waiting_for?)
            && sample.probe.collectives? > finisher.collectives?;
        is_proof.then_some(finisher)
    })
}

/// The rank whose early end explains an error that the engine has given on this one.
pub fn behind_engine_error<'a>(
    sample: &Sample,
    replica: &'a Replica,
    rank: u32,
) -> Option<&'a Position> {
    short_member(sample, replica, |group| group.entered)
        .or(replica.finisher())
        .filter(|_| !replica.finished().contains(rank))
}
