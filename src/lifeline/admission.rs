//! Decides whether a caller that has the token belongs to this job.

use super::card::Card;
use super::door::Admission;
use super::replica::Replica;

/// With its parent, a rank has at most 128 neighbours.
const CHILD_LIMIT: usize = 127;

pub fn judge(
    me: &Card,
    caller: &Card,
    is_rejoining: bool,
    children: usize,
    board: &Replica,
) -> Admission {
    let (mine, theirs) = (
        format!("rank {} on {}", me.rank, me.host),
        format!("rank {} on {}", caller.rank, caller.host),
    );
    let conflict = if caller.world_size != me.world_size {
        Some(format!(
            "the ranks disagree on the world size: {mine} says {}, and {theirs} says {}; give every rank the same",
            me.world_size, caller.world_size
        ))
    } else if caller.rank == me.rank || (!is_rejoining && board.joined().contains(caller.rank)) {
        Some(two_claims(caller))
    } else {
        None
    };
    // A job that is ending says nothing: the caller is of the next run, and will find its own cards.
    let is_ending = board.cause().is_some() || !board.finished().is_empty();
    match conflict {
        _ if caller.generation != me.generation || board.gone().contains(caller.rank) => {
            Admission::Busy
        }
        Some(_) if is_ending => Admission::Busy,
        Some(why) => Admission::Refuse(why),
        None if caller.rank < me.rank || children >= CHILD_LIMIT => Admission::Busy,
        None => Admission::Welcome,
    }
}

pub fn two_claims(second: &Card) -> String {
    format!(
        "two processes claim to be rank {} (one is on {}); give each its own rank, and each job its own UNHANG_RENDEZVOUS or UNHANG_JOB_ID",
        second.rank, second.host
    )
}
