//! The frames on a connection: `UH`, a version byte, a little-endian length, and a postcard body.

use serde::{Deserialize, Serialize};

use super::RankSet;
use super::card::{Card, Secret};
use super::facts::{Fact, Position};

const PREAMBLE: [u8; 3] = *b"UH\x01";
const HEADER: usize = PREAMBLE.len() + 4;

/// The largest body from a peer that has not shown its secret yet.
pub const STRANGER_LIMIT: usize = 2048;
/// The largest body of all.
pub const FRAME_LIMIT: usize = 1 << 20;

/// This is the wire format: add variants only at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// The caller's first frame. `token` is from the callee's card, and `card` is the caller's.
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
    Fact(Fact),
    /// Ranks to turn to if the sender leaves.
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
}
