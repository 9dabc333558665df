//! The lifeline: idle TCP connections that keep every rank's [`Replicas`] the same.
//!
//! It never blocks and has no thread: its owner polls, then calls [`Lifeline::advance`]. It reports
//! what it finds, and decides nothing about the job. It imports `os` and nothing of the guard, and is
//! public only for benchmarks and fuzzing.
//!
//! Each part imports only those before it: `wire`, `rendezvous`, `replica`, `transport`, `detector`,
//! `overlay`, `query`, `news`, `node`, `simulator`.

#![allow(missing_docs)]

mod detector;
mod news;
mod node;
mod overlay;
mod query;
mod rendezvous;
mod replica;
pub mod simulator;
mod transport;
mod wire;

pub use news::News;
pub use node::Lifeline;
pub use query::{ANSWERS_LIMIT, Answers, ITEM_LIMIT, QUESTION_LIMIT, QueryId};
pub use rendezvous::Directory;
pub use replica::{Replica, Replicas};
pub(crate) use transport::addresses;
pub use transport::{NetworkOptions, SharedSecret};
pub use wire::{
    Bulletin, CARD_CAPACITY, Card, Cause, CauseKind, Death, Departure, FRAME_LIMIT, Fact, Frame,
    Holds, KillCounts, LastWords, MappedFile, Memory, Obituary, Place, Position, RankSet, Secret,
    Sender, StopRound, Verdict,
};

pub use crate::os::poll::{Poll, Waker};
