//! The lifeline: a tree of idle TCP connections that keeps every rank's [`Replica`] the same.
//!
//! It never blocks and has no thread: its owner polls, then calls [`Lifeline::advance`]. It reports
//! what it finds, and decides nothing about the job. It is public only for benchmarks and fuzzing.

#![allow(missing_docs)]

mod admission;
mod card;
mod dialer;
mod directory;
mod door;
mod facts;
mod frame;
mod link;
mod neighbour;
mod network;
mod node;
mod rank_set;
mod relay;
mod replica;
mod suspect;
mod tree;
mod uplink;
#[cfg(test)]
mod wire_record;

pub use card::{CARD_CAPACITY, Card, Secret};
pub use directory::Directory;
pub use facts::{Cause, CauseKind, Departure, Fact, Holds, Position, StopRound, Verdict};
pub use frame::{FRAME_LIMIT, Frame};
pub use network::NetworkOptions;
pub(crate) use network::addresses;
pub use node::{Lifeline, News};
pub use rank_set::RankSet;
pub use replica::{Replica, Replicas};

pub use crate::os::poll::{Poll, Waker};
