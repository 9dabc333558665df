//! Which ranks may be compared: those of one pipeline stage that run the same code. A rank with no
//! like is never called slow.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::samples::Activity;
use super::tree::{Counted, ROOT};
use crate::calls::Records;

/// Bounds the work for a stage in which every rank runs other code.
const MOST_CLASSES: usize = 64;
/// A frame with fewer samples may be missing from another rank by chance.
const TELLING: f64 = 15.0;

/// Each class keeps the order of `ranks`, which is the least busy first.
pub fn classes<'a>(
    ranks: &'a [Counted<'a>],
    records: &Records,
    world_size: u32,
) -> Vec<Vec<&'a Counted<'a>>> {
    let stages = stages(records, world_size);
    let mut classes = BTreeMap::<_, Vec<Vec<&Counted>>>::new();
    for rank in ranks {
        let classes = classes
            .entry(stages.get(rank.profile.rank as usize))
            .or_default();
        match classes.iter().position(|class| is_like(rank, class[0])) {
            Some(index) => classes[index].push(rank),
            None if classes.len() < MOST_CLASSES => classes.push(vec![rank]),
            None => {}
        }
    }
    classes.into_values().flatten().collect()
}

/// A slow rank does all that its like does, and maybe more, and waits only where its like waits.
fn is_like(busier: &Counted, other: &Counted) -> bool {
    let covers = |one: &Counted, another: &Counted, activity| {
        let telling = TELLING.max(another.samples(activity, ROOT) / 5.0);
        let mut nodes = another
            .under
            .iter()
            .filter(|(key, count)| key.0 == activity && **count >= telling);
        nodes.all(|(&(_, node), _)| one.samples(activity, node) > 0.0)
    };
    covers(busier, other, Activity::Work) && covers(other, busier, Activity::Engine)
}

/// Disjoint sets of ranks.
struct Sets(Vec<u32>);

impl Sets {
    fn of(&mut self, mut rank: u32) -> u32 {
        while self.0[rank as usize] != rank {
            self.0[rank as usize] = self.0[self.0[rank as usize] as usize];
            rank = self.0[rank as usize];
        }
        rank
    }

    fn join(&mut self, a: u32, b: u32) {
        let (a, b) = (self.of(a), self.of(b));
        self.0[a.max(b) as usize] = a.min(b);
    }
}

/// For each rank, a number that the ranks of its stage share, or nothing if there is no pipeline.
///
/// Messages link the ranks of one pipeline. A group with at most one rank from each pipeline, as a
/// data or tensor parallel one has, links the ranks of one stage.
fn stages(records: &Records, world_size: u32) -> Vec<u32> {
    let groups = records.by_group(world_size);
    let [mut pipelines, mut stages] = [(); 2].map(|()| Sets((0..world_size).collect()));
    let mut has_pipeline = false;
    for (group, said) in &groups {
        let (members, size): (Vec<u32>, _) = (group.members.iter().collect(), said.len() as u32);
        let (mut links, mut shapes) = (Vec::new(), BTreeSet::new());
        for member in said.iter().flatten() {
            let messages = member
                .progress
                .calls
                .iter()
                .filter(|it| !it.operation.is_collective());
            let peers: Vec<u32> = messages.filter_map(|call| member.peer(call)).collect();
            let offsets = peers.iter().map(|peer| (peer + size - member.rank) % size);
            shapes.insert(offsets.collect::<BTreeSet<_>>());
            links.extend(
                peers
                    .iter()
                    .map(|&peer| [member.rank, peer].map(|it| members[it as usize])),
            );
        }
        // A ring has no ends. Pairs could be either, and are taken for two stages.
        let is_ring = shapes.len() == 1 && shapes.iter().flatten().any(|offset| offset * 2 != size);
        for [a, b] in links.into_iter().filter(|_| !is_ring) {
            pipelines.join(a, b);
            has_pipeline = true;
        }
    }
    if !has_pipeline {
        return Vec::new();
    }
    for group in groups.keys() {
        let mut seen = HashSet::new();
        if group
            .members
            .iter()
            .all(|rank| seen.insert(pipelines.of(rank)))
        {
            let pairs = group.members.iter().zip(group.members.iter().skip(1));
            pairs.for_each(|(a, b)| stages.join(a, b));
        }
    }
    (0..world_size).map(|rank| stages.of(rank)).collect()
}
