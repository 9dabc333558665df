//! A rank at the other end of a connection, and what it has yet to be told.
//!
//! All that it is owed goes out before a goodbye. A rank of the first release is sent only what
//! that release knows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::lifeline::detector::{LivenessProbe, Parting};
use crate::lifeline::replica::{ALL_TOPICS, Replicas, Topic, Topics};
use crate::lifeline::transport::{Break, Link, Transport};
use crate::lifeline::wire::{Card, FRAME_LIMIT, Frame, Purpose, RankSet, Secret};
use crate::os::poll::Poll;

/// News that follows other news waits this long, and a microsecond more for each byte, so that a
/// thousand ranks' answers travel as one frame.
const BATCHING: Duration = Duration::from_millis(5);
const NEVER_BATCHED: Topics = Topic::Conflict.bit() | Topic::Cause.bit();
/// A rank that has not answered a ping or a call for this long is silent.
pub const SILENT_AFTER: Duration = Duration::from_millis(60);

/// One that has spoken during this alert is far more likely slow than stopped. Were it gone round
/// as soon, every rank of a busy host would be calling at once.
const SPEAKER_SILENT_AFTER: Duration = Duration::from_millis(700);

/// Two ranks may have more than one connection, so routes name the connection.
pub type LinkId = u64;

/// What the neighbour is to this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Parent,
    Child,
    /// It is told nothing but this rank's will before the goodbye.
    Witness,
    /// It is in another guard.
    Bridge,
}

pub struct Neighbour {
    pub id: LinkId,
    pub card: Card,
    pub role: Role,
    pub purpose: Purpose,
    /// Whether this rank made the call.
    pub was_called: bool,
    pub run: Option<Secret>,
    /// A child's last word on the ranks at and below it.
    pub subtree: Option<RankSet>,
    link: Link,
    /// Until it has, it may not count us as its neighbour, and owes us no goodbye.
    has_spoken: bool,
    /// Whether its port is known to answer from here.
    has_answered: bool,
    first_probe: Option<LivenessProbe>,
    /// By guard number.
    owed: BTreeMap<u32, Topics>,
    owed_subtree: Option<RankSet>,
    offered_cards: BTreeSet<u32>,
    quiet_until: Instant,
    pinged: Option<Instant>,
    last_spoke: Option<Instant>,
    farewell: Option<Frame>,
    has_said_farewell: bool,
}

impl Neighbour {
    pub fn new(
        transport: &dyn Transport,
        id: LinkId,
        me: &Card,
        (mut link, card, purpose): (Link, Card, Purpose),
        was_called: bool,
    ) -> Self {
        if was_called {
            link.queue(&Frame::Confirm);
        }
        if !card.is_first_release() {
            link.carry_last_words();
        }
        let address = (link.peer, card.port).into();
        Self {
            id,
            role: match purpose {
                Purpose::Witness => Role::Witness,
                Purpose::Bridge => Role::Bridge,
                _ if card.rank < me.rank => Role::Parent,
                _ => Role::Child,
            },
            purpose,
            was_called,
            run: None,
            subtree: None,
            has_spoken: !was_called,
            has_answered: was_called,
            first_probe: (!was_called).then(|| LivenessProbe::new(transport, address)),
            owed: BTreeMap::from([(me.generation, ALL_TOPICS)]),
            owed_subtree: None,
            offered_cards: BTreeSet::from([card.rank]),
            quiet_until: link.opened,
            pinged: None,
            last_spoke: Some(transport.now()),
            farewell: None,
            has_said_farewell: false,
            link,
            card,
        }
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.link.watch(poll);
        self.first_probe.iter().for_each(|probe| probe.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let probe = self.first_probe.as_ref().map(|probe| probe.due);
        probe
            .into_iter()
            .chain(self.has_batch().then_some(self.quiet_until))
            .min()
    }

    pub fn is_ready(&mut self, poll: &Poll, now: Instant) -> bool {
        if let Some(outcome) = self
            .first_probe
            .as_mut()
            .and_then(|probe| probe.outcome(now))
        {
            (self.has_answered, self.first_probe) = (outcome.is_ok(), None);
        }
        self.link.is_ready(poll)
    }

    /// The next frame that is more than a ping or its answer.
    pub fn receive(&mut self, now: Instant) -> Result<Option<Frame>, Break> {
        while let Some(frame) = self.link.receive(FRAME_LIMIT)? {
            (self.has_spoken, self.last_spoke) = (true, Some(now));
            match frame {
                Frame::Ping => self.queue(&Frame::Pong),
                Frame::Pong => self.pinged = None,
                frame => return Ok(Some(frame)),
            }
        }
        Ok(None)
    }

    /// A rank closes the connection once it has read a goodbye or a release.
    pub fn has_taken_farewell(&self, how: Break) -> bool {
        self.has_said_farewell && how == Break::Closed
    }

    /// What the failure detector needs, if the connection should not have ended so.
    pub fn into_parting(self, how: Break) -> Option<Parting> {
        // A reset may have swallowed its first words, and it would then miss this rank's goodbye.
        let was_due = !(self.has_spoken || how == Break::Reset) || self.has_taken_farewell(how);
        (!was_due).then(|| Parting {
            card: self.card,
            link: self.link,
            how,
            has_answered: self.has_answered,
            is_witness: self.role == Role::Witness,
            owes_goodbye: self.has_spoken,
            redial: self.was_called.then_some(self.purpose),
        })
    }

    pub fn queue(&mut self, frame: &Frame) {
        if let Frame::Fact(fact) = frame
            && self.card.is_first_release()
            && let Some(older) = fact.for_first_release()
        {
            return self.queue(&Frame::Fact(older));
        }
        if !self.has_said_farewell && (frame.is_of_first_release() || !self.card.is_first_release())
        {
            self.link.queue(frame);
        }
    }

    pub fn is_keeping_up(&self) -> bool {
        self.link.backlog() == 0
    }

    /// The first release cannot answer a ping, so it is never silent.
    pub fn ping(&mut self, now: Instant) {
        if self.pinged.is_none() && self.role != Role::Witness && !self.card.is_first_release() {
            self.pinged = Some(now);
            self.queue(&Frame::Ping);
        }
    }

    /// Forgets that it has spoken lately, as an alert begins.
    pub fn doubt(&mut self) {
        self.last_spoke = None;
    }

    /// When it counts as silent, unless it answers its ping.
    pub fn silent_at(&self) -> Option<Instant> {
        let trusted_until = self.last_spoke.map(|at| at + SPEAKER_SILENT_AFTER);
        trusted_until.max(Some(self.pinged? + SILENT_AFTER))
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        self.silent_at().is_some_and(|at| now >= at)
    }

    pub fn owe(&mut self, generation: u32, topics: Topics) {
        *self.owed.entry(generation).or_default() |= topics;
    }

    pub fn owe_subtree(&mut self, subtree: &RankSet) {
        self.owed_subtree = Some(subtree.clone());
    }

    /// Sends those of the cards that it has not been sent yet.
    pub fn offer_cards<'a>(&mut self, cards: impl Iterator<Item = &'a Card>) {
        let new = cards.filter(|card| self.offered_cards.insert(card.rank));
        let peers: Vec<_> = new.map(|card| (card.clone(), card.protocol)).collect();
        if !peers.is_empty() {
            self.queue(&if self.card.is_first_release() {
                Frame::Cards(peers.into_iter().map(|(card, _)| card).collect())
            } else {
                Frame::Peers(peers)
            });
        }
    }

    pub fn hurry(&mut self) {
        self.quiet_until = self.link.opened;
    }

    pub fn say_goodbye(&mut self) {
        self.farewell.get_or_insert(Frame::Goodbye);
    }

    pub fn release(&mut self) {
        self.farewell.get_or_insert(Frame::Release);
    }

    pub fn is_released(&self) -> bool {
        matches!(self.farewell, Some(Frame::Release))
    }

    fn has_batch(&self) -> bool {
        (!self.owed.is_empty() || self.owed_subtree.is_some())
            && self.role != Role::Witness
            && self.is_keeping_up()
            && !self.has_said_farewell
    }

    /// Sends what it is owed. A neighbour that does not read gets only the latest, when it does.
    pub fn update(&mut self, replicas: &Replicas, now: Instant) {
        self.link.flush();
        let is_due = self.has_batch()
            && (now >= self.quiet_until
                || self.owed.values().any(|topics| topics & NEVER_BATCHED != 0));
        if !is_due && (self.farewell.is_none() || self.has_said_farewell) {
            return;
        }
        if let Some(subtree) = self.owed_subtree.take() {
            self.queue(&Frame::Subtree(subtree));
        }
        for (generation, topics) in std::mem::take(&mut self.owed) {
            for fact in replicas
                .of(generation)
                .iter()
                .flat_map(|replica| replica.facts(topics))
            {
                self.queue(&if generation == replicas.generation() {
                    Frame::Fact(fact)
                } else {
                    Frame::FactOf(generation, fact)
                });
            }
        }
        if let Some(farewell) = &self.farewell {
            self.link.queue(farewell);
            self.has_said_farewell = true;
        }
        self.quiet_until = now + BATCHING + Duration::from_micros(self.link.backlog() as u64);
        self.link.flush();
    }
}
