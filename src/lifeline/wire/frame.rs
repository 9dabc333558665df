//! The frames on a connection: `UH`, a version byte, a little-endian length, and a postcard body.

use serde::{Deserialize, Serialize};

use super::RankSet;
use super::card::{Card, Secret};
use super::death::{KillCounts, LastWords};
use super::facts::{Fact, Position};

const PREAMBLE: [u8; 3] = *b"UH\x01";
const HEADER: usize = PREAMBLE.len() + 4;

/// The largest body during a handshake.
pub const STRANGER_LIMIT: usize = 2048;
/// The largest body of all.
pub const FRAME_LIMIT: usize = 1 << 20;

/// This is the wire format: add variants only at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// The caller's first frame under protocol 0. `token` is from the callee's card, and `card` is the caller's.
    Hello {
        token: Secret,
        card: Card,
        is_rejoining: bool,
    },
    Welcome {
        answer: Secret,
    },
    Refusal {
        answer: Secret,
        why: String,
    },
    /// The caller may have tried several addresses and ranks at once. It keeps this one.
    Confirm,
    Goodbye,
    /// A fact of the sender's guard.
    Fact(Fact),
    /// Ranks to turn to if the sender leaves, under protocol 0.
    Cards(Vec<Card>),
    /// Asks every rank where it is. Answers go back the way that it came.
    Survey {
        origin: u32,
        number: u32,
    },
    Positions {
        origin: u32,
        number: u32,
        positions: Vec<Position>,
    },
    /// Asks these ranks to print their stacks.
    ShowStacks(RankSet),

    // From here on, protocol 1.
    /// The caller's first frame, with a nonce.
    Challenge(Secret),
    /// The callee's nonce, and its proof.
    Response(Secret, Proof),
    /// The caller's proof, and who it is.
    Introduction(Proof, Introduction),
    /// Ranks to turn to if the sender leaves or falls silent, each with its protocol.
    Peers(Vec<(Card, u16)>),
    /// The run that the sender belongs to, if it knows.
    Run(Option<Secret>),
    /// A fact of another guard than the sender's.
    FactOf(u32, Fact),
    /// The sender, and the ranks that are attached below it.
    Subtree(RankSet),
    Ping,
    Pong,
    /// The sender stays in the job, and has no more use for this connection.
    Release,
    /// Asks every rank. Answers go back the way that the latest round came.
    Query {
        id: u64,
        round: u32,
        limit_ms: u32,
        question: Vec<u8>,
        /// The ranks whose answers the asker has.
        answered: RankSet,
    },
    Answers {
        id: u64,
        items: Vec<(Vec<u8>, RankSet)>,
        answered: RankSet,
        cut: RankSet,
    },
    /// What to say if the sender is lost. Each replaces the last, and none withdraws it.
    LastWords(Option<Box<LastWords>>),
    KillCounts(KillCounts),
}

/// An HMAC-SHA-256.
pub type Proof = [u8; 32];

/// Why one rank calls another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// To become its child.
    Attach,
    /// To become its parent, in place of one that does not answer.
    Adopt,
    /// Only to see each other end.
    Witness,
    /// To join the lifelines of two guards.
    Bridge,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    pub card: Card,
    pub protocol: u16,
    pub purpose: Purpose,
    /// Whether others may know of the caller already.
    pub is_rejoining: bool,
    pub run: Option<Secret>,
    /// The caller took the card from the rendezvous, where a later run may have put it.
    pub needs_same_run: bool,
}

/// Bytes that are no frame. The connection is of no more use.
#[derive(Debug, PartialEq, Eq)]
pub struct Garbage;

impl Frame {
    pub fn encode(&self, out: &mut Vec<u8>) {
        if let Ok(body) = postcard::to_stdvec(self)
            && body.len() <= FRAME_LIMIT
        {
            out.extend(PREAMBLE);
            out.extend((body.len() as u32).to_le_bytes());
            out.extend(body);
        }
    }

    /// The last words that a handler can send, with no more than the signal, or their withdrawal.
    pub fn bare_words(signal: Option<i32>) -> Vec<u8> {
        let words = |signal| LastWords {
            signal,
            ..LastWords::default()
        };
        let mut bytes = Vec::new();
        Self::LastWords(signal.map(words).map(Box::new)).encode(&mut bytes);
        bytes
    }

    /// The first frame in `bytes` and its length, or `None` if more must come.
    pub fn decode(bytes: &[u8], limit: usize) -> Result<Option<(Self, usize)>, Garbage> {
        let Some(&[a, b, version, ref length @ ..]) = bytes.first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*length) as usize;
        if [a, b, version] != PREAMBLE || length > limit {
            return Err(Garbage);
        }
        let Some(body) = bytes.get(HEADER..HEADER + length) else {
            return Ok(None);
        };
        postcard::from_bytes(body)
            .map(|frame| Some((frame, HEADER + length)))
            .map_err(|_| Garbage)
    }

    /// The first release takes any other for garbage.
    pub fn is_of_first_release(&self) -> bool {
        use Frame::*;
        match self {
            Fact(fact) => fact.is_of_first_release(),
            Hello { .. } | Welcome { .. } | Refusal { .. } | Confirm | Goodbye => true,
            Cards(_) | Survey { .. } | Positions { .. } | ShowStacks(_) => true,
            _ => false,
        }
    }
}
