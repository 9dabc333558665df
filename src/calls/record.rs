//! One rank's record, and many ranks' records merged.
//!
//! Merged records grow with the number of groups and of different states, not of ranks. A state
//! holds no group's name and counts its peers from its own rank, so it is equal all along a ring,
//! and in every replica of a pipeline stage. Equal parts merge, whatever their order.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Call, Doubts, Members};
use crate::lifeline::RankSet;

/// A process group or a communicator. It is equal on all its members.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    /// No other group of the job with these members has it. It is not escaped.
    pub name: String,
    /// Its members.
    pub members: Members,
}

/// How far one rank has got in one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Progress {
    /// How many collectives it has called or queued.
    pub entered: u64,
    /// Its open calls, its last few collectives, and the last send to and receive from each peer.
    pub calls: Vec<Call>,
    /// What holds for all its calls on this group.
    pub doubts: Doubts,
}

/// What one rank says about one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupRecord {
    /// The group.
    pub group: Group,
    /// This rank's rank in it.
    pub rank: u32,
    /// How far it has got.
    pub progress: Progress,
}

/// What one rank says about its groups. Records merge best if all list them in the order of making.
pub type Record = Vec<GroupRecord>;

/// A piece of a record. Ranks that are in the same state have byte-equal pieces.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Part(Piece);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Piece {
    /// The record without its groups.
    State(Vec<Progress>),
    /// A group, and its index in the record.
    Group(Group, u32),
}

/// The records of any number of ranks, from one snapshot: each part, and the ranks that gave it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records(BTreeMap<Part, RankSet>);

/// One [`GroupRecord`], borrowed from [`Records`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership<'a> {
    /// The group.
    pub group: &'a Group,
    /// The rank in it.
    pub rank: u32,
    /// How far it has got. Read each call's peer with [`Self::peer`].
    pub progress: &'a Progress,
    size: u32,
}

impl Membership<'_> {
    /// The root or the peer of one of its calls, as a rank in the group.
    pub fn peer(&self, call: &Call) -> Option<u32> {
        let peer = call.peer.filter(|&peer| peer < self.size)?;
        Some(match call.operation.is_collective() {
            true => peer,
            false => ahead(self.rank, peer, self.size),
        })
    }
}

fn ahead(rank: u32, by: u32, size: u32) -> u32 {
    ((u64::from(rank) + u64::from(by)) % u64::from(size)) as u32
}

impl Part {
    /// The parts of the record of the job's rank `rank`. A group that gives this rank another number
    /// than the job does is left out, as its members would name the wrong ranks.
    pub fn of(rank: u32, record: Record) -> Vec<Self> {
        let (mut parts, mut state) = (Vec::new(), Vec::new());
        for mut said in record {
            let size = said.group.members.count();
            if said.group.members.get(said.rank) != Some(rank) {
                continue;
            }
            for call in &mut said.progress.calls {
                if !call.operation.is_collective() {
                    call.peer = call.peer.map(|peer| ahead(peer, size - said.rank, size));
                }
            }
            said.progress.calls.sort();
            parts.push(Self(Piece::Group(said.group, state.len() as u32)));
            state.push(said.progress);
        }
        if !state.is_empty() {
            parts.push(Self(Piece::State(state)));
        }
        parts
    }
}

impl FromIterator<(Part, RankSet)> for Records {
    fn from_iter<I: IntoIterator<Item = (Part, RankSet)>>(parts: I) -> Self {
        let mut merged = BTreeMap::<Part, Vec<u32>>::new();
        for (part, ranks) in parts {
            merged.entry(part).or_default().extend(ranks.iter());
        }
        let sets = merged.into_iter();
        Self(
            sets.map(|(part, ranks)| (part, ranks.into_iter().collect()))
                .collect(),
        )
    }
}

impl Records {
    /// Each part, and the ranks that gave it.
    pub fn parts(&self) -> impl Iterator<Item = (&Part, &RankSet)> {
        self.0.iter()
    }

    /// Each group that lies within the job, with what each of its ranks says of it.
    pub fn by_group(&self, world_size: u32) -> BTreeMap<&Group, Vec<Option<Membership<'_>>>> {
        let mut states = vec![&[][..]; world_size as usize];
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        // States sort first.
        for (part, ranks) in &self.0 {
            let (group, index) = match &part.0 {
                Piece::Group(group, index) => (group, *index as usize),
                Piece::State(state) => {
                    for rank in ranks.iter().take_while(|&rank| rank < world_size) {
                        states[rank as usize] = state;
                    }
                    continue;
                }
            };
            let size = group.members.count();
            if size > world_size || group.members.iter().any(|rank| rank >= world_size) {
                continue;
            }
            let said = groups
                .entry(group)
                .or_insert_with(|| vec![None; size as usize]);
            for (rank, member) in (0..).zip(group.members.iter()) {
                if ranks.contains(member) {
                    let progress = states[member as usize].get(index);
                    said[rank as usize] = progress.map(|progress| Membership {
                        group,
                        rank,
                        progress,
                        size,
                    });
                }
            }
        }
        groups
    }
}
