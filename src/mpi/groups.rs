//! A guard on a part of `MPI_COMM_WORLD`, beside other groups that `MPI_Abort` would end too.
//!
//! The other ranks may have no guard, so nothing here is a collective or a message to them. Those
//! that have one leave their section server's address with MPI's name service.

use super::engine::{Caller, Place};
use crate::section_server::SectionServer;
use crate::{Result, guard};

const LONGEST_LIST: usize = 60;

/// The ranks of the world that are not in the communicator.
pub fn outsiders(place: &Place) -> Vec<u32> {
    let mut members: Vec<_> = place.members.iter().flatten().collect();
    members.sort_unstable();
    let is_outside = |rank: &u32| members.binary_search(&rank).is_err();
    (0..place.world_size).filter(is_outside).collect()
}

/// What the ranks are numbered within, unless their numbers are those of the world.
pub fn scope(place: &Place) -> Option<String> {
    let Some(members) = place.members.iter().copied().collect::<Option<Vec<_>>>() else {
        return Some("a communicator that reaches past MPI_COMM_WORLD".into());
    };
    if members.iter().copied().eq(0..place.world_size) {
        return None;
    }
    let mut runs = Vec::<String>::new();
    for run in members.chunk_by(|a, b| a + 1 == *b) {
        if runs.join(", ").len() > LONGEST_LIST {
            runs.push("...".into());
            break;
        }
        runs.push(match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    }
    let noun = if members.len() == 1 { "rank" } else { "ranks" };
    let runs = runs.join(", ");
    Some(format!("a communicator of {noun} {runs} of MPI_COMM_WORLD"))
}

fn name_of(rank: u32) -> String {
    format!("unhang-sections-{rank}")
}

/// Lets the other groups see this rank's sections. If that cannot be, the job goes on without.
pub fn announce(caller: &Caller, place: &Place, interfaces: &[String]) -> Option<SectionServer> {
    let server = SectionServer::start(interfaces).ok()?;
    let name = name_of((*place.members.get(place.rank as usize)?)?);
    let _ = caller.get()?.publish(&name, server.address());
    Some(server)
}

/// For `on_failure`. One rank that waits holds the rest, so only the one that failed does.
pub fn wait_for(outsiders: &[u32], caller: &Caller, server: &SectionServer) -> Result<()> {
    let is_local = || guard::outcome().is_some_and(|outcome| outcome.is_local);
    let Some(engine) = caller.get().filter(|_| is_local()) else {
        return Ok(());
    };
    let found = (outsiders.iter()).filter_map(|&rank| engine.lookup(&name_of(rank)));
    server.wait(&found.filter(|it| !it.is_empty()).collect::<Vec<_>>())
}
