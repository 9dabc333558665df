//! Which neighbours are owed which facts. Those of another guard go only to ranks of the same run.

use super::bridge::Bridges;
use super::neighbour::{LinkId, Neighbour, Role};
use crate::lifeline::replica::{ALL_TOPICS, Replicas, Topic};
use crate::lifeline::wire::{Fact, Frame};

pub fn post(replicas: &mut Replicas, generation: u32, fact: Fact) {
    if let Some(replica) = replicas.of_mut(generation) {
        replica.post(fact);
    }
}

/// Owes the replicas' changes to every neighbour but their source, and says whether any is urgent.
pub fn spread(
    replicas: &mut Replicas,
    bridges: &Bridges,
    neighbours: &mut [Neighbour],
    source: Option<LinkId>,
) -> bool {
    let (own, mut is_urgent) = (replicas.generation(), false);
    for (generation, replica) in replicas.all_mut() {
        let changes = replica.take_changes();
        if changes == 0 {
            continue;
        }
        is_urgent |= replica.cause().is_some()
            || !replica.signalled().is_empty()
            || changes & Topic::Stop.bit() != 0;
        for neighbour in neighbours
            .iter_mut()
            .filter(|neighbour| Some(neighbour.id) != source)
        {
            if generation == own || bridges.is_my_run(neighbour.run) {
                neighbour.owe(generation, changes);
            }
        }
    }
    is_urgent
}

/// Follows up a neighbour's word on its run. The id spreads from parent to child, and to any rank
/// of the guard that has none.
pub fn settle_run(
    replicas: &Replicas,
    bridges: &mut Bridges,
    neighbours: &mut [Neighbour],
    index: usize,
) {
    let Neighbour { id, role, run, .. } = neighbours[index];
    let is_adopted = run.is_some()
        && run != bridges.run()
        && (role == Role::Parent || (role == Role::Child && bridges.run().is_none()));
    if is_adopted {
        bridges.join_run(run);
    }
    for neighbour in neighbours
        .iter_mut()
        .filter(|other| is_adopted || other.id == id)
    {
        if is_adopted {
            neighbour.queue(&Frame::Run(run));
        }
        if bridges.is_my_run(neighbour.run) {
            replicas
                .others()
                .for_each(|(generation, _)| neighbour.owe(generation, ALL_TOPICS));
        } else if neighbour.role == Role::Bridge {
            neighbour.release();
        }
    }
}
