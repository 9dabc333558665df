//! What a rank does with frames: posts facts, and passes each on to the neighbours that need it.

use std::time::Instant;

use super::RankSet;
use super::card::Card;
use super::facts::{Fact, Position};
use super::frame::{FRAME_LIMIT, Frame};
use super::link::Break;
use super::neighbour::Neighbour;
use super::node::{Lifeline, News};
use super::replica::{Replica, Replicas};
use crate::os::poll::Poll;

const SURVEY_ROUTE_LIMIT: usize = 64;

impl Lifeline {
    pub fn start_survey(&mut self, number: u32) {
        self.broadcast(
            &Frame::Survey {
                origin: self.me.rank,
                number,
            },
            None,
        );
    }

    pub fn answer_survey(&mut self, origin: u32, number: u32, positions: Vec<Position>) {
        let route = self.survey_routes.get(&origin);
        if let Some(neighbour) = self
            .neighbours
            .iter_mut()
            .find(|neighbour| Some(&neighbour.card.rank) == route)
        {
            neighbour.link.queue(&Frame::Positions {
                origin,
                number,
                positions,
            });
        }
    }

    pub fn ask_for_stacks(&mut self, ranks: RankSet) {
        self.broadcast(&Frame::ShowStacks(ranks), None);
    }

    /// Has the next `send` hold nothing back for a batch.
    pub fn hurry(&mut self) {
        self.neighbours.iter_mut().for_each(Neighbour::hurry);
    }

    /// Sends what is new on `board`.
    pub fn send(&mut self, replicas: &mut Replicas) {
        let board = replicas.own_mut();
        self.spread(board, None);
        let now = Instant::now();
        self.neighbours
            .iter_mut()
            .for_each(|neighbour| neighbour.update(board, now, self.is_leaving));
    }

    fn spread(&mut self, board: &mut Replica, source: Option<u32>) {
        let changes = board.take_changes();
        for neighbour in self
            .neighbours
            .iter_mut()
            .filter(|neighbour| Some(neighbour.card.rank) != source)
        {
            neighbour.owed |= changes;
        }
    }

    fn broadcast(&mut self, frame: &Frame, source: Option<u32>) {
        for neighbour in self
            .neighbours
            .iter_mut()
            .filter(|neighbour| Some(neighbour.card.rank) != source)
        {
            neighbour.link.queue(frame);
        }
    }

    /// Tells each child of the ranks below it, which it could attach to.
    pub(super) fn share_cards(&mut self, cards: &[Card]) {
        for child in self
            .neighbours
            .iter_mut()
            .filter(|neighbour| neighbour.card.rank > self.me.rank)
        {
            let lower: Vec<_> = cards
                .iter()
                .filter(|card| card.rank < child.card.rank)
                .cloned()
                .collect();
            if !lower.is_empty() {
                child.link.queue(&Frame::Cards(lower));
            }
        }
    }

    pub(super) fn listen_to(
        &mut self,
        index: usize,
        poll: &Poll,
        board: &mut Replica,
        news: &mut Vec<News>,
    ) -> Result<(), Break> {
        let link = &self.neighbours[index].link;
        // The handshake may have read past its own last frame.
        if !link.is_ready(poll) && !link.has_unread() {
            return Ok(());
        }
        let rank = self.neighbours[index].card.rank;
        while let Some(frame) = self.neighbours[index].link.receive(FRAME_LIMIT)? {
            self.neighbours[index].has_spoken = true;
            match frame {
                Frame::Fact(fact) => {
                    self.spread(board, None);
                    board.post(fact);
                    self.spread(board, Some(rank));
                }
                Frame::Goodbye => {
                    board.post(Fact::Gone(RankSet::of(rank)));
                    return Err(Break::Closed);
                }
                Frame::Cards(mut cards) => {
                    cards.retain(|card| {
                        card.is_sound() && card.rank < self.me.rank && self.uplink.learn(card)
                    });
                    self.share_cards(&cards);
                }
                Frame::Survey { origin, number } => {
                    if self.survey_routes.len() >= SURVEY_ROUTE_LIMIT {
                        self.survey_routes.pop_last();
                    }
                    self.survey_routes.insert(origin, rank);
                    self.broadcast(&frame, Some(rank));
                    news.push(News::Survey { origin, number });
                }
                Frame::Positions {
                    origin,
                    number,
                    positions,
                } if origin == self.me.rank => news.push(News::Positions { number, positions }),
                Frame::Positions {
                    origin,
                    number,
                    positions,
                } => self.answer_survey(origin, number, positions),
                Frame::ShowStacks(ref ranks) => {
                    news.extend(ranks.contains(self.me.rank).then_some(News::ShowStacks));
                    self.broadcast(&frame, Some(rank));
                }
                Frame::Hello { .. }
                | Frame::Welcome { .. }
                | Frame::Refusal { .. }
                | Frame::Confirm => return Err(Break::Other),
            }
        }
        Ok(())
    }
}
