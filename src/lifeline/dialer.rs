//! Calls other ranks: all of a card's addresses at once, and one card after another.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::card::Card;
use super::frame::{Frame, STRANGER_LIMIT};
use super::link::Link;
use crate::os::poll::Poll;

/// How long a call has to itself before the next card is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(3);
const CALL_LIMIT: usize = 48;

pub enum Answer {
    Welcomed(Link, Box<Card>),
    Refused(String),
}

#[derive(Default)]
pub struct Dialer {
    untried: VecDeque<Card>,
    calls: Vec<(Link, Card)>,
}

impl Dialer {
    /// Puts cards in line, but for those that are there already.
    pub fn extend(&mut self, cards: impl IntoIterator<Item = Card>) {
        for card in cards {
            if !self.untried.contains(&card)
                && !self.calls.iter().any(|(_, called)| *called == card)
            {
                self.untried.push_back(card);
            }
        }
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.calls.iter().for_each(|(link, _)| link.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let give_up = self.calls.first().map(|(link, _)| link.opened + PATIENCE);
        self.next_call_at().into_iter().chain(give_up).min()
    }

    fn next_call_at(&self) -> Option<Instant> {
        let (newest, _) = self
            .calls
            .last()
            .filter(|_| !self.untried.is_empty() && self.calls.len() < CALL_LIMIT)?;
        Some(newest.opened + HEAD_START)
    }

    /// The first answer from a rank that knows its own secret. All other calls end with it.
    pub fn advance(
        &mut self,
        poll: &Poll,
        now: Instant,
        me: &Card,
        is_rejoining: bool,
    ) -> Option<Answer> {
        for (mut link, card) in std::mem::take(&mut self.calls) {
            let reply = match link.is_ready(poll).then(|| link.check_connected()) {
                Some(Ok(true)) => {
                    link.flush();
                    link.receive(STRANGER_LIMIT)
                }
                Some(Err(why)) => Err(why),
                _ => Ok(None),
            };
            let answer = match reply {
                Ok(Some(Frame::Welcome { answer })) if answer == card.answer => {
                    Answer::Welcomed(link, Box::new(card))
                }
                Ok(Some(Frame::Refusal { answer, why })) if answer == card.answer => {
                    link.queue(&Frame::Confirm);
                    link.flush();
                    Answer::Refused(why)
                }
                Ok(None) if now < link.opened + PATIENCE => {
                    self.calls.push((link, card));
                    continue;
                }
                _ => continue,
            };
            *self = Self::default();
            return Some(answer);
        }
        while (self.calls.is_empty() || self.next_call_at().is_some_and(|at| now >= at))
            && let Some(card) = self.untried.pop_front()
        {
            for mut link in card
                .addresses_for(me)
                .into_iter()
                .filter_map(|address| Link::dial(address).ok())
            {
                link.queue(&Frame::Hello {
                    token: card.token,
                    card: me.clone(),
                    is_rejoining,
                });
                self.calls.push((link, card.clone()));
            }
        }
        None
    }
}
