//! What travels between ranks, and its encoding, which later releases only add to.
//!
//! It imports nothing else of the lifeline.

mod card;
mod death;
mod facts;
mod frame;
mod rank_set;
#[cfg(test)]
mod record;

pub use card::{ADDRESS_LIMIT, CARD_CAPACITY, Card, PROTOCOL, Secret};
pub use death::{Death, KillCounts, LastWords, MappedFile, Memory, Place, Sender};
pub use facts::{
    Bulletin, Cause, CauseKind, Departure, Fact, HoldLimit, Holds, Obituary, Position, StopRound,
    Verdict,
};
pub use frame::{FRAME_LIMIT, Frame, Introduction, Proof, Purpose, STRANGER_LIMIT};
pub use rank_set::RankSet;
