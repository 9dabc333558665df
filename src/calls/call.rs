//! One call to the engine, and the doubts that keep it out of a proof. Plain data.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Not};

use serde::{Deserialize, Serialize};

/// What a call does. The order is that of the C constants and of the wire, so it only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Operation {
    /// A collective that has no name here. It is compared with nothing.
    #[default]
    Other,
    Send,
    Receive,
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Scan,
    /// A collective that makes a group out of this one.
    NewGroup,
    /// The collective that ends the engine.
    Finalize,
}

const OPERATIONS: [(Operation, &str); 15] = [
    (Operation::Other, "collective"),
    (Operation::Send, "send"),
    (Operation::Receive, "receive"),
    (Operation::Barrier, "barrier"),
    (Operation::Broadcast, "broadcast"),
    (Operation::AllReduce, "all_reduce"),
    (Operation::Reduce, "reduce"),
    (Operation::AllGather, "all_gather"),
    (Operation::Gather, "gather"),
    (Operation::Scatter, "scatter"),
    (Operation::ReduceScatter, "reduce_scatter"),
    (Operation::AllToAll, "all_to_all"),
    (Operation::Scan, "scan"),
    (Operation::NewGroup, "new_group"),
    (Operation::Finalize, "finalize"),
];

impl Operation {
    /// The inverse of `as u64`.
    #[inline]
    pub fn from_code(code: u64) -> Option<Self> {
        Some(OPERATIONS.get(usize::try_from(code).ok()?)?.0)
    }

    /// Whether it takes a place in its group's order.
    #[inline]
    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Receive)
    }

    /// Whether it has a root, or the peer of a send or a receive.
    #[inline]
    pub fn has_peer(self) -> bool {
        use Operation::*;
        matches!(self, Send | Receive | Broadcast | Reduce | Gather | Scatter)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(OPERATIONS[*self as usize].1)
    }
}

/// How far a call has got on this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    /// It has ended here. A send that has ended may not have been received.
    #[default]
    Done,
    /// It is posted, and the rank does not wait for it.
    Pending,
    /// The rank waits for it.
    Blocked,
}

impl CallState {
    /// The inverse of `as u64`.
    #[inline]
    pub fn from_code(code: u64) -> Option<Self> {
        match code {
            0 => Some(Self::Done),
            1 => Some(Self::Pending),
            2 => Some(Self::Blocked),
            _ => None,
        }
    }
}

/// One call. What is `None` is unknown, or may differ between ranks, and is never compared.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    /// What it does.
    pub operation: Operation,
    /// From 1: a collective's place in its group's order, or a send's or a receive's place among
    /// those with the same peer. 0 for a send or a receive that is not counted.
    pub number: u64,
    /// The root or the peer, as a rank in the group. A receive with none takes any source.
    pub peer: Option<u32>,
    /// A send's or a receive's tag. A receive with none takes any.
    pub tag: Option<u32>,
    /// The size that all members of a collective must agree on.
    pub bytes: Option<u64>,
    /// The type that they must agree on.
    pub datatype: Option<String>,
    /// How far it has got.
    pub state: CallState,
    /// What could end the wait for it.
    pub doubts: Doubts,
    /// Where the program made it, such as "train.py:93". It is not escaped.
    pub site: Option<String>,
}

impl Call {
    /// Whether it is pending or blocked.
    pub fn is_open(&self) -> bool {
        self.state != CallState::Done
    }
}

/// A reason why a wait may yet end. The order is that of the C flags and of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The rank made calls that its record lacks.
    Incomplete,
    /// Another thread of the rank has called the engine.
    OtherThread,
    /// The call is asynchronous, and the rank is not known to wait for it.
    NotWaitedFor,
    /// The wait ends with any one of its calls.
    AnyRequest,
    /// The wait has a limit of its own.
    OwnLimit,
    /// The program shortened the group's timeout.
    ShortTimeout,
    /// The collective may end on this rank before all members have entered it.
    MayNotWait,
    /// The group's sends and receives are not all counted.
    Uncounted,
    /// A send has not been received.
    SendPending,
    /// The receive takes any source.
    AnySource,
    /// A member has not entered the call on which others disagree.
    NotAllEntered,
    /// A member has got past the call on which they disagree, and may go on.
    NotAllBlocked,
    /// No earlier snapshot shows the same.
    SeenOnce,
}

const DOUBTS: [(Doubt, &str); 13] = [
    (Doubt::Incomplete, "a record is incomplete"),
    (Doubt::OtherThread, "another thread uses the engine"),
    (Doubt::NotWaitedFor, "a call is not waited for"),
    (Doubt::AnyRequest, "a wait takes any request"),
    (Doubt::OwnLimit, "a wait has its own limit"),
    (Doubt::ShortTimeout, "the program shortened the timeout"),
    (Doubt::MayNotWait, "a call may end without every member"),
    (Doubt::Uncounted, "sends are not counted"),
    (Doubt::SendPending, "a send is pending"),
    (Doubt::AnySource, "a receive takes any source"),
    (Doubt::NotAllEntered, "not every member has entered"),
    (Doubt::NotAllBlocked, "not every member is stuck"),
    (Doubt::SeenOnce, "it was seen only once"),
];

/// A set of doubts. A bit that this release does not know is a doubt too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Doubts(pub u16);

impl Doubts {
    /// No doubt.
    pub const NONE: Self = Self(0);

    /// Whether there is no doubt.
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// Whether `doubt` is one of them.
    pub fn has(self, doubt: Doubt) -> bool {
        !(self & doubt).is_empty()
    }

    /// Those that this release knows.
    pub fn iter(self) -> impl Iterator<Item = Doubt> {
        DOUBTS.iter().map(|row| row.0).filter(move |&d| self.has(d))
    }
}

impl From<Doubt> for Doubts {
    fn from(doubt: Doubt) -> Self {
        Self(1 << doubt as u16)
    }
}

impl<T: Into<Doubts>> BitOr<T> for Doubts {
    type Output = Self;
    fn bitor(self, other: T) -> Self {
        Self(self.0 | other.into().0)
    }
}

impl<T: Into<Doubts>> BitAnd<T> for Doubts {
    type Output = Self;
    fn bitand(self, other: T) -> Self {
        Self(self.0 & other.into().0)
    }
}

impl<T: Into<Doubts>> BitOrAssign<T> for Doubts {
    fn bitor_assign(&mut self, other: T) {
        *self = *self | other;
    }
}

impl Not for Doubts {
    type Output = Self;
    fn not(self) -> Self {
        Self(!self.0)
    }
}

impl FromIterator<Doubts> for Doubts {
    fn from_iter<I: IntoIterator<Item = Doubts>>(sets: I) -> Self {
        sets.into_iter().fold(Self::NONE, Self::bitor)
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(DOUBTS[*self as usize].1)
    }
}
