//! Whom one blocked call waits for. A wait has no doubt only if it cannot end until every rank that
//! it names has made another call.

use super::view::{Blocked, GroupView};
use crate::calls::{Call, CallState, Doubt, Doubts, Membership, Operation};

/// Whom a collective cannot end without. Ranks that agree on this share one wait.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Needs {
    Everyone,
    Root(u32),
    /// It depends on the engine's algorithm, as for a rank that gives its part to a reduction.
    Unknown,
}

#[derive(Default)]
pub struct Wait {
    /// The job's ranks. With a doubt, any of them may be enough. With none of them, all is posted.
    pub awaited: Vec<u32>,
    pub doubts: Doubts,
    /// The one awaited rank is blocked in what looks like the matching send or receive.
    pub looks_matched: bool,
}

impl Needs {
    pub fn of(Blocked { member, call, .. }: Blocked) -> Self {
        use Operation::*;
        let root = member.peer(call);
        match (call.operation, root) {
            _ if (call.doubts | member.progress.doubts).has(Doubt::MayNotWait) => Self::Unknown,
            (Barrier | AllReduce | AllGather | ReduceScatter | AllToAll, _) => Self::Everyone,
            (NewGroup | Finalize, _) => Self::Everyone,
            (Reduce | Gather, Some(root)) if root == member.rank => Self::Everyone,
            (Broadcast | Scatter, Some(root)) => Self::Root(root),
            _ => Self::Unknown,
        }
    }
}

impl Wait {
    fn new(awaited: Vec<u32>, doubts: impl Into<Doubts>) -> Self {
        Self {
            awaited,
            doubts: doubts.into(),
            looks_matched: false,
        }
    }

    pub fn for_collective(group: &GroupView, number: u64, needs: Needs) -> Self {
        let (mut needed, mut behind, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (&rank, said)) in (0..).zip(group.members.iter().zip(&group.said)) {
            match said {
                None => unknown.push(rank),
                Some(member) if member.progress.entered >= number => {}
                _ if [Needs::Everyone, Needs::Root(index)].contains(&needs) => needed.push(rank),
                _ => behind.push(rank),
            }
        }
        if !needed.is_empty() {
            Self::new(needed, Doubts::NONE)
        } else if unknown.is_empty() {
            Self::new(behind, Doubt::MayNotWait)
        } else {
            Self::new([behind, unknown].concat(), Doubt::Incomplete)
        }
    }

    pub fn for_any_source(members: Vec<u32>) -> Self {
        Self::new(members, Doubt::AnySource)
    }

    /// A send to, or a receive from, the group's rank `peer`.
    pub fn for_peer(group: &GroupView, Blocked { member, call, .. }: Blocked, peer: u32) -> Self {
        let awaited = vec![group.members[peer as usize]];
        let Some(other) = group.said[peer as usize] else {
            return Self::new(awaited, Doubt::Incomplete);
        };
        let is_send = call.operation == Operation::Send;
        let (sender, receiver) = if is_send {
            (member, other)
        } else {
            (other, member)
        };
        let sends = || with_peer(sender, Operation::Send, Some(receiver.rank));
        let receives = |source| with_peer(receiver, Operation::Receive, source);
        let sent = last(sends());
        let posted = last(receives(Some(sender.rank)));
        let open = receives(Some(sender.rank))
            .filter(|it| it.is_open())
            .count() as u64;

        let is_counted = call.number > 0
            && !(sender.progress.doubts | receiver.progress.doubts).has(Doubt::Uncounted);
        let doubts = match posted.checked_sub(open) {
            _ if is_send => Doubt::SendPending.into(),
            _ if !is_counted => Doubt::Uncounted.into(),
            // Each receive that has ended took one send, so none is left.
            Some(received) if received == sent => Doubts::NONE,
            Some(received) if received < sent => Doubt::SendPending.into(),
            _ => Doubt::Incomplete.into(),
        };
        let looks_matched = if is_send {
            let mut takers = receives(Some(sender.rank)).chain(receives(None));
            takers.any(|receive| is_transfer(call, receive))
                && (!is_counted || sent <= posted + last(receives(None)))
        } else {
            sends().any(|send| is_transfer(send, call)) && (!is_counted || posted <= sent)
        };
        Self {
            awaited,
            looks_matched: looks_matched && !doubts.is_empty(),
            doubts,
        }
    }
}

fn with_peer<'a>(
    member: Membership<'a>,
    operation: Operation,
    peer: Option<u32>,
) -> impl Iterator<Item = &'a Call> {
    let calls = member.progress.calls.iter();
    calls.filter(move |call| call.operation == operation && member.peer(call) == peer)
}

fn last<'a>(calls: impl Iterator<Item = &'a Call>) -> u64 {
    calls.map(|call| call.number).max().unwrap_or(0)
}

/// Whether both ends are blocked, and their tags fit.
pub fn is_transfer(send: &Call, receive: &Call) -> bool {
    [send.state, receive.state] == [CallState::Blocked; 2]
        && send.tag.zip(receive.tag).is_none_or(|(a, b)| a == b)
}
