//! What the parts of the overlay see in one turn, and the two things that they can do about it.

use std::time::Instant;

use super::book::Book;
use super::neighbour::{Neighbour, Role};
use crate::lifeline::replica::Replica;
use crate::lifeline::transport::{Dialer, Transport};
use crate::lifeline::wire::{Card, Purpose};

pub struct Turn<'a> {
    pub now: Instant,
    pub me: &'a Card,
    pub fan_out: u32,
    pub is_leaving: bool,
    pub replica: &'a Replica,
    pub book: &'a Book,
    pub neighbours: &'a mut [Neighbour],
    pub transport: &'a dyn Transport,
    pub dialer: &'a mut Dialer,
    /// The ranks whose cards to look up.
    pub wanted: Vec<u32>,
}

impl Turn<'_> {
    pub fn call(&mut self, card: &Card, purpose: Purpose, is_looked_up: bool) {
        self.dialer
            .call(self.transport, self.me, card, purpose, is_looked_up);
    }

    pub fn in_role(&self, role: Role) -> impl Iterator<Item = &Neighbour> {
        self.neighbours
            .iter()
            .filter(move |neighbour| neighbour.role == role && !neighbour.is_released())
    }

    /// Those in that role that are not silent.
    pub fn answering(&self, role: Role) -> impl Iterator<Item = &Neighbour> {
        self.in_role(role)
            .filter(|neighbour| !neighbour.is_silent(self.now))
    }

    /// When each call to a would-be parent began, the oldest first.
    pub fn calls_upward(&self) -> impl Iterator<Item = Instant> {
        let is_upward =
            |card: &Card, purpose| purpose == Purpose::Attach && card.rank < self.me.rank;
        self.dialer
            .calls()
            .filter_map(move |(card, purpose, since)| is_upward(card, purpose).then_some(since))
    }
}
