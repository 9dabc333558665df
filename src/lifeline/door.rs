//! Lets callers in. A stranger costs a few kilobytes for a few seconds, and changes nothing.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::card::Card;
use super::frame::{Frame, STRANGER_LIMIT};
use super::link::Link;
use crate::os::poll::Poll;
use crate::os::unshared::Unshared;

/// Beyond this many, the oldest is dropped, and those without the token go first.
const WAITING_LIMIT: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);
/// With no descriptor left the listener stays readable, and watching it would spin.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// What to do with a caller that has the token.
pub enum Admission {
    Welcome,
    /// It should try another rank, or later.
    Busy,
    Refuse(String),
}

struct Caller {
    link: Link,
    /// Set once it has been answered: its card, or why it was refused.
    card: Option<Result<Card, String>>,
}

pub struct Door {
    listener: Unshared<Socket>,
    waiting: VecDeque<Caller>,
    paused_until: Option<Instant>,
}

impl Door {
    pub fn new(listener: Unshared<Socket>) -> Self {
        Self {
            listener,
            waiting: VecDeque::new(),
            paused_until: None,
        }
    }

    pub fn watch(&self, poll: &mut Poll) {
        if self.paused_until.is_none() {
            poll.watch(self.listener.as_raw_fd(), false);
        }
        self.waiting
            .iter()
            .for_each(|caller| caller.link.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.waiting
            .iter()
            .map(|caller| caller.link.opened + PATIENCE)
            .chain(self.paused_until)
            .min()
    }

    /// The callers that have confirmed a welcome or a refusal. A hello alone counts for nothing, as
    /// its sender may have gone elsewhere. `judge` gets a card, and whether it rejoins.
    pub fn advance(
        &mut self,
        poll: &Poll,
        now: Instant,
        me: &Card,
        mut judge: impl FnMut(&Card, bool) -> Admission,
    ) -> Vec<(Link, Result<Card, String>)> {
        let mut admitted = Vec::new();
        let mut serve = |mut caller: Caller| loop {
            match (caller.link.receive(STRANGER_LIMIT), caller.card.take()) {
                (Ok(None), card) => return Some(Caller { card, ..caller }),
                (Ok(Some(Frame::Confirm)), Some(card)) => {
                    admitted.push((caller.link, card));
                    return None;
                }
                (
                    Ok(Some(Frame::Hello {
                        token,
                        card,
                        is_rejoining,
                    })),
                    None,
                ) if token == me.token && card.is_sound() => {
                    let answer = me.answer;
                    let (reply, verdict) = match judge(&card, is_rejoining) {
                        Admission::Welcome => (Frame::Welcome { answer }, Ok(card)),
                        Admission::Refuse(why) => (
                            Frame::Refusal {
                                answer,
                                why: why.clone(),
                            },
                            Err(why),
                        ),
                        Admission::Busy => return None,
                    };
                    caller.link.queue(&reply);
                    caller.link.flush();
                    caller.card = Some(verdict);
                }
                _ => return None,
            }
        };
        for caller in std::mem::take(&mut self.waiting) {
            let caller = if caller.link.is_ready(poll) {
                serve(caller)
            } else {
                Some(caller)
            };
            self.waiting
                .extend(caller.filter(|caller| now < caller.link.opened + PATIENCE));
        }
        self.paused_until.take_if(|until| now >= *until);
        // A bounded number in each turn, so that a flood cannot starve the neighbours.
        for _ in 0..if poll.is_ready(self.listener.as_raw_fd()) {
            WAITING_LIMIT / 2
        } else {
            0
        } {
            match Link::accept(&self.listener) {
                Ok(link) => self.waiting.extend(serve(Caller { link, card: None })),
                Err(error) => {
                    let is_passing = matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted
                    );
                    self.paused_until = (!is_passing).then(|| now + PAUSE_AFTER_ERROR);
                    break;
                }
            }
            if self.waiting.len() > WAITING_LIMIT {
                self.waiting.remove(
                    self.waiting
                        .iter()
                        .position(|caller| caller.card.is_none())
                        .unwrap_or(0),
                );
            }
        }
        admitted
    }
}
