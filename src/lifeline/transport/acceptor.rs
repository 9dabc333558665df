//! Lets callers in. A stranger costs a few kilobytes for a few seconds, and changes nothing.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::handshake::{Nonces, SharedSecret, Side};
use super::link::Link;
use super::stream::{Listener, Transport};
use crate::lifeline::wire::{Card, Frame, Introduction, Purpose, STRANGER_LIMIT};
use crate::os::poll::Poll;

/// Beyond this many, one is dropped: the oldest of those that have got the least far.
const WAITING_LIMIT: usize = 64;
const PATIENCE: Duration = Duration::from_secs(10);
/// With no descriptor left the listener stays readable, and watching it would spin.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// What to do with a caller that has proved itself.
pub enum Admission {
    Welcome,
    /// It should try another rank, or later.
    Busy,
    Refuse(String),
}

/// The caller's card and purpose, or why it was refused.
type Verdict = Result<(Box<Card>, Purpose), String>;

enum Stage {
    Unknown,
    Challenged(Nonces),
    Judged(Verdict),
}

pub struct Acceptor {
    listener: Box<dyn Listener>,
    secret: Option<SharedSecret>,
    waiting: VecDeque<(Link, Stage)>,
    paused_until: Option<Instant>,
}

impl Acceptor {
    pub fn new(listener: Box<dyn Listener>, secret: Option<SharedSecret>) -> Self {
        Self {
            listener,
            secret,
            waiting: VecDeque::new(),
            paused_until: None,
        }
    }

    pub fn watch(&self, poll: &mut Poll) {
        if self.paused_until.is_none() {
            self.listener.watch(poll);
        }
        self.waiting.iter().for_each(|(link, _)| link.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let oldest = self.waiting.front().map(|(link, _)| link.opened + PATIENCE);
        oldest.into_iter().chain(self.paused_until).min()
    }

    /// Listens again if the program has closed the socket, and says whether it had.
    pub fn mend(&mut self, now: Instant) -> bool {
        self.paused_until.take_if(|until| now >= *until);
        self.listener.mend().unwrap_or_else(|_| {
            self.paused_until = Some(now + PAUSE_AFTER_ERROR);
            true
        })
    }

    /// The callers that have confirmed a welcome or a refusal. Until then a caller counts for
    /// nothing, as it may have gone elsewhere.
    pub fn advance(
        &mut self,
        transport: &dyn Transport,
        poll: &Poll,
        me: &Card,
        judge: impl Fn(&Introduction) -> Admission,
    ) -> Vec<(Link, Verdict)> {
        let now = transport.now();
        let (mut confirmed, secret) = (Vec::new(), self.secret);
        let mut serve = |mut link: Link, mut stage: Stage| loop {
            stage = match (link.receive(STRANGER_LIMIT).ok()?, stage) {
                (None, stage) => return Some((link, stage)),
                (Some(Frame::Confirm), Stage::Judged(verdict)) => {
                    confirmed.push((link, verdict));
                    return None;
                }
                (Some(frame), stage) => {
                    let (reply, next) = respond(transport, me, secret, &judge, stage, frame)?;
                    link.send(&reply);
                    next
                }
            };
        };
        for (link, stage) in std::mem::take(&mut self.waiting) {
            let caller = if link.is_ready(poll) {
                serve(link, stage)
            } else {
                Some((link, stage))
            };
            self.waiting
                .extend(caller.filter(|(link, _)| now < link.opened + PATIENCE));
        }
        // A bounded number in each turn, so that a flood cannot starve the neighbours.
        let tries = if self.listener.is_ready(poll) {
            WAITING_LIMIT / 2
        } else {
            0
        };
        for _ in 0..tries {
            match self.listener.accept() {
                Ok((stream, peer)) => self
                    .waiting
                    .extend(serve(Link::accepted(stream, peer, now), Stage::Unknown)),
                Err(error) => {
                    use io::ErrorKind::{ConnectionAborted, WouldBlock};
                    let is_passing = matches!(error.kind(), WouldBlock | ConnectionAborted);
                    self.paused_until = (!is_passing).then(|| now + PAUSE_AFTER_ERROR);
                    break;
                }
            }
            if self.waiting.len() > WAITING_LIMIT {
                let least =
                    (0..self.waiting.len()).min_by_key(|&index| match self.waiting[index].1 {
                        Stage::Unknown => 0,
                        Stage::Challenged(_) => 1,
                        Stage::Judged(_) => 2,
                    });
                self.waiting.remove(least.unwrap_or(0));
            }
        }
        confirmed
    }
}

/// The reply to a frame of the handshake, and the stage after it. `None` ends the connection.
fn respond(
    transport: &dyn Transport,
    me: &Card,
    secret: Option<SharedSecret>,
    judge: impl Fn(&Introduction) -> Admission,
    stage: Stage,
    frame: Frame,
) -> Option<(Frame, Stage)> {
    let mut caller = match (stage, frame) {
        (Stage::Unknown, Frame::Challenge(caller)) => {
            let nonces = Nonces {
                secret,
                caller,
                callee: transport.random().ok()?,
            };
            let response = Frame::Response(nonces.callee, nonces.prove(Side::Callee, me));
            return Some((response, Stage::Challenged(nonces)));
        }
        (Stage::Challenged(nonces), Frame::Introduction(proof, caller))
            if nonces.is_proved(Side::Caller, me, &proof) =>
        {
            caller
        }
        (
            Stage::Unknown,
            Frame::Hello {
                token,
                card,
                is_rejoining,
            },
        ) if token == me.token && secret.is_none() => Introduction {
            card,
            protocol: 0,
            purpose: Purpose::Attach,
            is_rejoining,
            run: None,
            needs_same_run: false,
        },
        _ => return None,
    };
    caller.card.protocol = caller.protocol;
    let answer = me.answer;
    let (reply, verdict) = match caller.card.is_sound().then(|| judge(&caller))? {
        Admission::Welcome => (
            Frame::Welcome { answer },
            Ok((Box::new(caller.card), caller.purpose)),
        ),
        Admission::Refuse(why) => (
            Frame::Refusal {
                answer,
                why: why.clone(),
            },
            Err(why),
        ),
        Admission::Busy => return None,
    };
    Some((reply, Stage::Judged(verdict)))
}
