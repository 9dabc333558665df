//! What each rank leaves with its neighbours, to be opened only if it is lost.
//!
//! A will goes no further than that, so a healthy job's tree carries none.

use std::collections::BTreeMap;

use super::neighbour::Neighbour;
use crate::lifeline::wire::{Card, Death, Frame, KillCounts, LastWords};

#[derive(Default)]
struct Will {
    words: Option<Box<LastWords>>,
    counts: Option<KillCounts>,
}

impl Will {
    fn amend(&mut self, frame: Frame) {
        match frame {
            Frame::LastWords(words) => self.words = words,
            Frame::KillCounts(counts) => self.counts = Some(counts),
            _ => {}
        }
    }
}

#[derive(Default)]
pub struct Wills {
    own: Will,
    /// By guard number and rank.
    kept: BTreeMap<(u32, u32), Will>,
}

impl Wills {
    /// Takes a [`Frame::LastWords`] or a [`Frame::KillCounts`] of this rank's.
    pub fn amend_own(&mut self, frame: Frame, neighbours: &mut [Neighbour]) {
        neighbours.iter_mut().for_each(|it| it.queue(&frame));
        self.own.amend(frame);
    }

    /// Takes such a frame from the owner of `card`.
    pub fn amend(&mut self, card: &Card, frame: Frame) {
        let will = self.kept.entry((card.generation, card.rank));
        will.or_default().amend(frame);
    }

    /// Words that were withdrawn while a connection was down must not stay.
    pub fn catch_up(&self, newcomer: &mut Neighbour) {
        newcomer.queue(&Frame::LastWords(self.own.words.clone()));
        if let Some(counts) = &self.own.counts {
            newcomer.queue(&Frame::KillCounts(counts.clone()));
        }
    }

    pub fn open(&mut self, card: &Card) -> Death {
        let will = self.kept.remove(&(card.generation, card.rank));
        let Will { words, counts } = will.unwrap_or_default();
        words.map_or(Death::Silent(counts), Death::Signal)
    }
}
