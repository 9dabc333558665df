//! The failure detector: what became of a neighbour whose connection broke with no goodbye?
//!
//! It probes the neighbour's port. Only a prompt refusal proves that the process is gone, so a rank
//! that is slow or stopped is never lost. It may import `wire`, `transport` and `replica`.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::replica::Replicas;
use super::transport::{Break, Link, Transport, keepalive_period};
use super::wire::{Card, Purpose};
use crate::os::poll::Poll;

/// A dying process may close its listener after the connection, so one answer proves nothing.
const CLEARED_AFTER: Duration = Duration::from_secs(2);
/// A rank whose program closed every descriptor needs a moment to listen again.
const LOST_AFTER: Duration = Duration::from_millis(3);
/// A witness has not been told all that the rank said, so it lets the rank's parent judge first.
const WITNESS_DELAY: Duration = Duration::from_millis(200);
const PROBE_PATIENCE: Duration = Duration::from_millis(1500);

/// A bare connection, which the peer's kernel answers even while its process is stopped.
pub struct LivenessProbe {
    link: Result<Link, Break>,
    pub due: Instant,
}

impl LivenessProbe {
    pub fn new(transport: &dyn Transport, address: SocketAddr) -> Self {
        let link = Link::dial(transport, address);
        let patience = link.as_ref().map_or(Duration::ZERO, |_| PROBE_PATIENCE);
        Self {
            link,
            due: transport.now() + patience,
        }
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.link.iter().for_each(|link| link.watch(poll));
    }

    pub fn outcome(&mut self, now: Instant) -> Option<Result<(), Break>> {
        match self
            .link
            .as_mut()
            .map_err(|why| *why)
            .and_then(Link::check_connected)
        {
            Ok(false) => (now >= self.due).then_some(Err(Break::Other)),
            outcome => Some(outcome.map(drop)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Alive,
    Lost,
    /// It ended during an outage, which may have swallowed its goodbye.
    EndedUnseen,
    /// The only finding after which the probing goes on.
    Unreachable,
}

/// A connection that broke with no goodbye.
pub struct Parting {
    pub card: Card,
    pub link: Link,
    pub how: Break,
    /// A port that never answered may be behind a firewall that refuses everything.
    pub has_answered: bool,
    /// A witness reports a loss, and leaves outages to the tree.
    pub is_witness: bool,
    /// One that never spoke may not have counted this rank, so its end proves nothing.
    pub owes_goodbye: bool,
    /// Why this rank had called it, if it had.
    pub redial: Option<Purpose>,
}

struct Suspect {
    card: Card,
    address: SocketAddr,
    broke: Instant,
    last_heard: Instant,
    has_answered: bool,
    is_witness: bool,
    owes_goodbye: bool,
    redial: Option<Purpose>,
    /// Whether its port has answered since it was last called.
    is_worth_a_call: bool,
    after_outage: bool,
    /// Whether it may be about to reconnect, as when this rank's own program closed the socket.
    may_return: bool,
    is_unreachable: bool,
    probe: Option<LivenessProbe>,
    next_probe: Instant,
}

pub struct Detector {
    unreachable: Duration,
    suspects: Vec<Suspect>,
}

impl Detector {
    pub fn new(unreachable: Duration) -> Self {
        Self {
            unreachable,
            suspects: Vec::new(),
        }
    }

    /// Has a link break once its peer's host is unreachable, and clears that peer.
    pub fn monitor(&mut self, link: &Link, card: &Card) {
        link.keep_alive(self.unreachable);
        self.suspects.retain(|suspect| !suspect.card.is(card));
    }

    pub fn suspect(&mut self, parting: Parting, now: Instant) {
        let Parting {
            card,
            link,
            how,
            has_answered,
            is_witness,
            owes_goodbye,
            redial,
        } = parting;
        let silence = link.silence();
        let was_long_silent = silence > keepalive_period(self.unreachable) * 3 / 2;
        let after_outage = match how {
            Break::Closed => false,
            Break::Reset => was_long_silent,
            Break::Refused | Break::Other => true,
        };
        let knows_less =
            |other: &Suspect| !other.owes_goodbye || (other.is_witness && owes_goodbye);
        self.suspects
            .retain(|other| !(knows_less(other) && other.card.is(&card)));
        if !self.suspects(&card) {
            self.suspects.push(Suspect {
                address: SocketAddr::new(link.peer, card.port),
                card,
                broke: now,
                last_heard: now
                    .checked_sub(silence)
                    .filter(|_| after_outage)
                    .unwrap_or(now),
                has_answered,
                is_witness,
                owes_goodbye,
                redial,
                is_worth_a_call: false,
                after_outage,
                may_return: !after_outage || !was_long_silent,
                is_unreachable: false,
                probe: None,
                next_probe: if is_witness { now + WITNESS_DELAY } else { now },
            });
        }
    }

    pub fn suspects(&self, card: &Card) -> bool {
        self.suspects.iter().any(|suspect| suspect.card.is(card))
    }

    /// Whether a suspect may be about to reconnect.
    pub fn awaits_a_return(&self) -> bool {
        self.suspects.iter().any(|suspect| suspect.may_return)
    }

    /// The suspects that this rank had called, and has just seen alive.
    pub fn take_redials(&mut self) -> impl Iterator<Item = (&Card, Purpose)> {
        self.suspects.iter_mut().filter_map(|suspect| {
            let is_due = std::mem::take(&mut suspect.is_worth_a_call);
            is_due.then_some(&suspect.card).zip(suspect.redial)
        })
    }

    pub fn unreachable(&self) -> impl Iterator<Item = &Card> {
        self.suspects
            .iter()
            .filter(|suspect| suspect.is_unreachable)
            .map(|suspect| &suspect.card)
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.suspects
            .iter()
            .flat_map(|suspect| &suspect.probe)
            .for_each(|probe| probe.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let due = |suspect: &Suspect| {
            suspect
                .probe
                .as_ref()
                .map_or(suspect.next_probe, |probe| probe.due)
        };
        self.suspects.iter().map(due).min()
    }

    pub fn advance(
        &mut self,
        transport: &dyn Transport,
        replicas: &Replicas,
    ) -> Vec<(Finding, Card)> {
        let mut findings = Vec::new();
        self.suspects.retain_mut(|suspect| {
            if replicas.has_left(&suspect.card) || (suspect.is_witness && suspect.after_outage) {
                return false;
            }
            let finding = suspect.advance(transport, self.unreachable);
            if finding.is_some() && !suspect.owes_goodbye {
                return false;
            }
            findings.extend(finding.map(|finding| (finding, suspect.card.clone())));
            matches!(finding, None | Some(Finding::Unreachable))
        });
        findings
    }
}

impl Suspect {
    fn advance(&mut self, transport: &dyn Transport, unreachable: Duration) -> Option<Finding> {
        let now = transport.now();
        if self.probe.is_none() && now >= self.next_probe {
            self.probe = Some(LivenessProbe::new(transport, self.address));
        }
        let outcome = self.probe.as_mut()?.outcome(now)?;
        let age = now - self.broke;
        self.probe = None;
        self.next_probe = now + (age / 2).clamp(Duration::from_millis(1), Duration::from_secs(1));
        match outcome {
            Ok(()) | Err(Break::Reset) => {
                (self.has_answered, self.is_worth_a_call) = (true, true);
                (age >= CLEARED_AFTER).then_some(Finding::Alive)
            }
            Err(Break::Refused) if self.after_outage => Some(Finding::EndedUnseen),
            Err(Break::Refused) => {
                let proof = if self.has_answered {
                    LOST_AFTER
                } else {
                    CLEARED_AFTER
                };
                (age >= proof).then_some(Finding::Lost)
            }
            Err(_) => {
                self.after_outage |= age >= CLEARED_AFTER;
                self.may_return &= age < CLEARED_AFTER;
                let is_news = !self.is_unreachable
                    && !self.is_witness
                    && now - self.last_heard >= unreachable;
                self.is_unreachable |= is_news;
                is_news.then_some(Finding::Unreachable)
            }
        }
    }
}
