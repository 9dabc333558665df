//! Two snapshots, indexed by group and by rank: which calls have lasted, and each rank's doubts.

use super::Side;
use crate::calls::{Call, CallState, Doubt, Doubts, Group, Membership, Operation, Records};
use crate::lifeline::RankSet;

/// What the records do not say. A rank that is silent, or has no record, is simply not in them.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// How many ranks it has.
    pub world_size: u32,
    /// The ranks that will make no new call.
    pub finished: RankSet,
}

pub struct GroupView<'a> {
    pub group: &'a Group,
    /// The job's ranks.
    pub members: Vec<u32>,
    pub said: Vec<Option<Membership<'a>>>,
    before: Option<Vec<Option<Membership<'a>>>>,
    /// A member that gives up can break the others' waits, even from outside a cycle.
    pub doubts: Doubts,
}

/// A call that a rank is blocked in.
#[derive(Clone, Copy)]
pub struct Blocked<'a> {
    pub group: usize,
    pub member: Membership<'a>,
    pub call: &'a Call,
}

#[derive(Clone, Default)]
pub struct RankView<'a> {
    pub blocked: Vec<Blocked<'a>>,
    pub doubts: Doubts,
    /// It has finished, and waits for nothing.
    pub is_gone: bool,
}

pub struct View<'a> {
    pub groups: Vec<GroupView<'a>>,
    pub ranks: Vec<RankView<'a>>,
}

impl GroupView<'_> {
    /// Whether this member's call has lasted, as far as is known.
    pub fn has_lasted(&self, member: Membership, call: &Call) -> bool {
        let Some(before) = &self.before else {
            return true;
        };
        let earlier = before.get(member.rank as usize).copied().flatten();
        earlier.is_some_and(|earlier| earlier.progress.calls.contains(call))
    }

    pub fn have_all_entered(&self, number: u64) -> bool {
        (self.said.iter()).all(|said| said.is_some_and(|it| it.progress.entered >= number))
    }

    fn is_unchanged(&self, member: Membership) -> bool {
        let before = self.before.as_ref();
        let earlier = before.and_then(|said| *said.get(member.rank as usize)?);
        earlier.is_some_and(|earlier| earlier.progress == member.progress)
    }

    /// These ranks, in the call that `member` has made.
    pub fn side(&self, ranks: RankSet, member: Membership, call: &Call) -> Side {
        let peer = member.peer(call).map(|peer| self.members[peer as usize]);
        Side {
            ranks,
            group: self.group.name.clone(),
            call: Call {
                peer,
                ..call.clone()
            },
        }
    }
}

impl<'a> View<'a> {
    pub fn new(job: &Job, now: &'a Records, before: Option<&'a Records>) -> Self {
        let mut before = before.map(|records| records.by_group(job.world_size));
        let groups = now.by_group(job.world_size).into_iter();
        let groups = groups.map(|(group, said)| GroupView {
            group,
            members: group.members.iter().collect(),
            doubts: said.iter().flatten().map(may_give_up).collect(),
            said,
            before: (before.as_mut()).map(|groups| groups.remove(group).unwrap_or_default()),
        });
        let groups: Vec<_> = groups.collect();
        let mut ranks = vec![RankView::default(); job.world_size as usize];
        let mut has_moved = vec![false; ranks.len()];
        for (index, group) in groups.iter().enumerate() {
            for &member in group.said.iter().flatten() {
                let number = group.members[member.rank as usize] as usize;
                let rank = &mut ranks[number];
                rank.doubts |= member.progress.doubts & !about_one_group();
                if !group.is_unchanged(member) {
                    rank.doubts |= Doubt::SeenOnce;
                }
                for call in member.progress.calls.iter().filter(|call| call.is_open()) {
                    if call.operation == Operation::Send {
                        rank.doubts |= Doubt::SendPending;
                    }
                    if call.state != CallState::Blocked {
                        continue;
                    }
                    rank.doubts |= call.doubts | group.doubts;
                    if group.has_lasted(member, call) {
                        rank.blocked.push(Blocked {
                            group: index,
                            member,
                            call,
                        });
                    } else {
                        has_moved[number] = true;
                    }
                }
            }
        }
        for ((number, rank), has_moved) in (0..).zip(&mut ranks).zip(has_moved) {
            if has_moved && rank.doubts.has(Doubt::AnyRequest) {
                rank.blocked.clear();
            }
            // These two say how a call waits, and `wait` weighs them.
            rank.doubts = rank.doubts & !(Doubts::from(Doubt::MayNotWait) | Doubt::Uncounted);
            rank.is_gone = rank.blocked.is_empty() && job.finished.contains(number);
        }
        Self { groups, ranks }
    }

    /// Takes the records of a group's members for incomplete.
    pub fn distrust(&mut self, group: usize) {
        for &rank in &self.groups[group].members {
            self.ranks[rank as usize].doubts |= Doubt::Incomplete;
        }
    }

    /// The ranks that are blocked.
    pub fn waiting(&self) -> RankSet {
        let blocked = (0..)
            .zip(&self.ranks)
            .filter(|(_, rank)| !rank.blocked.is_empty());
        blocked.map(|(number, _)| number).collect()
    }
}

fn limits() -> Doubts {
    Doubts::from(Doubt::ShortTimeout) | Doubt::OwnLimit
}

/// The doubts of a group that do not reach a wait on another.
fn about_one_group() -> Doubts {
    limits() | Doubt::MayNotWait | Doubt::Uncounted
}

fn may_give_up(member: &Membership) -> Doubts {
    let open = member.progress.calls.iter().filter(|call| call.is_open());
    (open.map(|call| call.doubts).collect::<Doubts>() | member.progress.doubts) & limits()
}
