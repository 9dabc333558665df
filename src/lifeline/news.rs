//! What the lifeline tells its owner.

use std::time::Instant;

use super::query::{Answers, QueryId};
use super::wire::{Death, Position};

/// What [`super::Lifeline::advance`] found. A rank comes with its host.
#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// The rank is not yet among those gone, so that the owner can post its cause first.
    Lost {
        generation: u32,
        rank: u32,
        host: String,
        death: Death,
    },
    EndedUnseen(u32, String),
    Unreachable(u32, String),
    /// Look these ranks' cards up, and pass them to [`super::Lifeline::learn`].
    Wanted(Vec<u32>),
    /// Answer with [`super::Lifeline::answer_survey`].
    Survey {
        origin: u32,
        number: u32,
    },
    Positions {
        number: u32,
        positions: Vec<Position>,
    },
    ShowStacks,
    /// Answer with [`super::Lifeline::answer`], in this turn or a later one. The asker stops waiting at
    /// `deadline`, and the way back takes up to 40 ms for each hop.
    Question {
        id: QueryId,
        question: Vec<u8>,
        deadline: Instant,
    },
    /// The outcome of [`super::Lifeline::ask`].
    Answers {
        id: QueryId,
        answers: Answers,
    },
}
