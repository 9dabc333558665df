//! Calls other ranks, at all of a card's addresses at once, with a bounded number of sockets.
//!
//! A callee learns nothing until it has proved itself, unless its card is of the first release.

use std::time::{Duration, Instant};

use super::handshake::{Nonces, SharedSecret, Side};
use super::link::Link;
use super::stream::{Break, Transport};
use crate::lifeline::wire::{Card, Frame, Introduction, Purpose, STRANGER_LIMIT, Secret};
use crate::os::poll::Poll;

const PATIENCE: Duration = Duration::from_secs(3);
const CALL_LIMIT: usize = 64;
/// A call that has waited this long gives up its place to a new one.
const OVERDUE: Duration = Duration::from_millis(250);

pub enum Reply {
    /// The link is not confirmed yet: drop it, and it never counted.
    Welcomed(Link, Box<Card>, Purpose),
    Refused(String),
}

struct Call {
    link: Link,
    card: Card,
    purpose: Purpose,
    is_looked_up: bool,
    /// Kept until the callee has proved itself.
    nonce: Option<Secret>,
}

/// Says who the caller is, given the callee, the purpose, and whether the card was looked up.
pub type Introduce<'a> = &'a dyn Fn(&Card, Purpose, bool) -> Introduction;

pub struct Dialer {
    secret: Option<SharedSecret>,
    /// The oldest first.
    calls: Vec<Call>,
}

impl Dialer {
    pub fn new(secret: Option<SharedSecret>) -> Self {
        let calls = Vec::new();
        Self { secret, calls }
    }

    pub fn has_room(&self, now: Instant) -> bool {
        let in_the_way = self.calls.len().checked_sub(CALL_LIMIT);
        in_the_way.is_none_or(|index| now >= self.calls[index].link.opened + OVERDUE)
    }

    /// Starts a call, unless that one is under way.
    pub fn call(
        &mut self,
        transport: &dyn Transport,
        me: &Card,
        card: &Card,
        purpose: Purpose,
        is_looked_up: bool,
    ) {
        if self
            .calls
            .iter()
            .any(|call| call.card.is(card) && call.purpose == purpose)
            || (card.is_first_release() && (purpose != Purpose::Attach || self.secret.is_some()))
        {
            return;
        }
        self.calls
            .drain(..self.calls.len().saturating_sub(CALL_LIMIT - 1));
        for address in card.addresses_for(me) {
            if let (Ok(link), Ok(nonce)) = (Link::dial(transport, address), transport.random()) {
                let (card, nonce) = (card.clone(), Some(nonce));
                self.calls.push(Call {
                    link,
                    card,
                    purpose,
                    is_looked_up,
                    nonce,
                });
            }
        }
    }

    /// Each callee, why it is called, and since when.
    pub fn calls(&self) -> impl DoubleEndedIterator<Item = (&Card, Purpose, Instant)> {
        self.calls
            .iter()
            .map(|call| (&call.card, call.purpose, call.link.opened))
    }

    pub fn hang_up(&mut self, is_unwanted: impl Fn(&Card, Purpose) -> bool) {
        self.calls
            .retain(|call| !is_unwanted(&call.card, call.purpose));
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.calls.iter().for_each(|call| call.link.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.calls.iter().find_map(Call::deadline)
    }

    /// The next reply. The same call's other addresses end with it.
    pub fn advance(&mut self, poll: &Poll, now: Instant, introduce: Introduce) -> Option<Reply> {
        let mut index = 0;
        while let Some(call) = self.calls.get_mut(index) {
            let verdict = match call.advance(poll, self.secret, introduce) {
                Ok(None) if call.deadline().is_none_or(|at| now < at) => {
                    index += 1;
                    continue;
                }
                outcome => outcome.ok().flatten(),
            };
            let Call {
                mut link,
                card,
                purpose,
                ..
            } = self.calls.remove(index);
            let Some(verdict) = verdict else { continue };
            self.hang_up(|other, its_purpose| other.is(&card) && its_purpose == purpose);
            return Some(match verdict {
                Ok(()) => Reply::Welcomed(link, Box::new(card), purpose),
                Err(why) => {
                    link.send(&Frame::Confirm);
                    Reply::Refused(why)
                }
            });
        }
        None
    }
}

impl Call {
    /// A rank left behind is called only once, so that call waits for as long as it is stopped.
    fn deadline(&self) -> Option<Instant> {
        let waits =
            self.purpose == Purpose::Bridge && !self.is_looked_up && !self.link.is_connecting();
        (!waits).then(|| self.link.opened + PATIENCE)
    }

    /// Gives the callee's welcome or refusal, once it has come.
    fn advance(
        &mut self,
        poll: &Poll,
        secret: Option<SharedSecret>,
        introduce: Introduce,
    ) -> Result<Option<Result<(), String>>, Break> {
        let was_connecting = self.link.is_connecting();
        if !self.link.is_ready(poll) || !self.link.check_connected()? {
            return Ok(None);
        }
        let me = || introduce(&self.card, self.purpose, self.is_looked_up);
        match self.nonce.filter(|_| was_connecting) {
            Some(_) if self.card.is_first_release() => {
                let Introduction {
                    card, is_rejoining, ..
                } = me();
                let token = self.card.token;
                self.link.queue(&Frame::Hello {
                    token,
                    card,
                    is_rejoining,
                });
                self.nonce = None;
            }
            Some(nonce) => self.link.queue(&Frame::Challenge(nonce)),
            None => {}
        }
        self.link.flush();
        match (self.link.receive(STRANGER_LIMIT)?, self.nonce) {
            (None, _) => Ok(None),
            (Some(Frame::Response(callee, proof)), Some(caller)) => {
                let nonces = Nonces {
                    secret,
                    caller,
                    callee,
                };
                if !nonces.is_proved(Side::Callee, &self.card, &proof) {
                    return Err(Break::Other);
                }
                self.link.send(&Frame::Introduction(
                    nonces.prove(Side::Caller, &self.card),
                    me(),
                ));
                self.nonce = None;
                Ok(None)
            }
            (Some(Frame::Welcome { answer }), None) if answer == self.card.answer => {
                Ok(Some(Ok(())))
            }
            (Some(Frame::Refusal { answer, why }), None) if answer == self.card.answer => {
                Ok(Some(Err(why)))
            }
            _ => Err(Break::Other),
        }
    }
}
