//! A rank's connections, from the handshake to the goodbye. It owns the overlay's other parts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admission::{Callee, two_claims};
use super::book::Book;
use super::bridge::{Bridges, Memory};
use super::broadcast::Broadcasts;
use super::detour::Detours;
use super::gossip;
use super::neighbour::{LinkId, Neighbour, Role};
use super::turn::Turn;
use super::uplink::Uplink;
use super::wills::Wills;
use crate::Result;
use crate::lifeline::detector::{Detector, Finding};
use crate::lifeline::replica::Replicas;
use crate::lifeline::transport::{
    Acceptor, Admission, Break, Dialer, Link, NetworkOptions, Reply, Transport,
};
use crate::lifeline::wire::{Card, Death, Fact, Frame, Introduction, PROTOCOL, Purpose, RankSet};
use crate::os::poll::Poll;

/// A job that has been whole for this long keeps its lifeline when another claims one of its ranks.
const ESTABLISHED: Duration = Duration::from_secs(1);

/// Why a connection is over.
enum End {
    Farewell,
    Broken(Break),
}

/// What one turn brought.
pub struct Report {
    /// Questions that came for the first time, and answers, each with its connection.
    pub messages: Vec<(LinkId, Frame)>,
    pub findings: Vec<(Finding, Card)>,
    /// The ranks whose cards to look up.
    pub wanted: Vec<u32>,
}

pub struct Mesh {
    transport: Arc<dyn Transport>,
    me: Card,
    fan_out: u32,
    acceptor: Acceptor,
    dialer: Dialer,
    neighbours: Vec<Neighbour>,
    links_made: LinkId,
    book: Book,
    uplink: Uplink,
    detours: Detours,
    bridges: Bridges,
    broadcasts: Broadcasts,
    detector: Detector,
    wills: Wills,
    whole_since: Option<Instant>,
    /// Whether the neighbours are due new cards, and the parents a new subtree.
    has_new_cards: bool,
    has_new_subtree: bool,
    /// Whether others may know of this rank although it has no parent now.
    is_rejoining: bool,
    is_leaving: bool,
}

impl Mesh {
    pub fn open(
        transport: Arc<dyn Transport>,
        memory: Memory,
        rank: u32,
        world_size: u32,
        options: &NetworkOptions,
        replicas: &mut Replicas,
    ) -> Result<Self> {
        let listening = transport.listen(options, rank)?;
        let me = Card {
            rank,
            world_size,
            generation: replicas.generation(),
            token: transport.random()?,
            answer: transport.random()?,
            host: listening.host,
            network: listening.network,
            port: listening.port,
            addresses: listening.addresses,
            protocol: PROTOCOL,
        };
        replicas.own_mut().post(Fact::Joined(RankSet::of(rank)));
        Ok(Self {
            fan_out: options.fan_out,
            acceptor: Acceptor::new(listening.listener, options.secret),
            dialer: Dialer::new(options.secret),
            neighbours: Vec::new(),
            links_made: 0,
            book: Book::default(),
            uplink: Uplink::new(transport.now()),
            detours: Detours::default(),
            bridges: Bridges::new(&me, memory, transport.random()?, replicas),
            broadcasts: Broadcasts::default(),
            detector: Detector::new(options.unreachable),
            wills: Wills::default(),
            whole_since: None,
            has_new_cards: false,
            has_new_subtree: false,
            is_rejoining: false,
            is_leaving: false,
            transport,
            me,
        })
    }

    pub fn card(&self) -> &Card {
        &self.me
    }

    pub fn run(&self) -> Option<u64> {
        self.bridges.run().map(|run| run.0[0])
    }

    pub fn neighbours(&self) -> impl Iterator<Item = &Card> {
        self.neighbours.iter().map(|neighbour| &neighbour.card)
    }

    pub fn learn(&mut self, card: Card) {
        if card.generation != self.me.generation {
            self.bridges.learn(&self.me, card);
        } else if card.rank != self.me.rank {
            self.detours.learn(&card);
            if card.rank < self.me.rank && self.book.learn(card, true) {
                self.uplink.hurry();
            }
        } else if !card.is(&self.me) {
            // If whoever published this same rank is alive, it refuses, and says why.
            self.dialer
                .call(&*self.transport, &self.me, &card, Purpose::Attach, true);
        }
    }

    pub fn unreachable(&self) -> Option<&Card> {
        self.detector
            .unreachable()
            .find(|card| card.generation <= self.me.generation)
    }

    pub fn leave(&mut self) {
        (self.is_leaving, self.has_new_cards) = (true, true);
    }

    pub fn has_left(&self) -> bool {
        self.is_leaving && self.neighbours.is_empty() && !self.detector.awaits_a_return()
    }

    pub fn hurry(&mut self) {
        self.neighbours.iter_mut().for_each(Neighbour::hurry);
    }

    pub fn amend_will(&mut self, frame: Frame) {
        self.wills.amend_own(frame, &mut self.neighbours);
    }

    pub fn open_will(&mut self, card: &Card) -> Death {
        self.wills.open(card)
    }

    pub fn routes(&mut self) -> &mut [Neighbour] {
        &mut self.neighbours
    }

    /// Sends `answer` back the way that `question` came.
    pub fn reply(&mut self, question: &Frame, answer: &Frame) {
        let route = self.broadcasts.source_of(question);
        let route = self
            .neighbours
            .iter_mut()
            .find(|neighbour| Some(neighbour.id) == route);
        route.into_iter().for_each(|route| route.queue(answer));
    }

    pub fn watch(&self, poll: &mut Poll) -> Option<Instant> {
        self.acceptor.watch(poll);
        self.dialer.watch(poll);
        self.detector.watch(poll);
        self.neighbours
            .iter()
            .for_each(|neighbour| neighbour.watch(poll));
        let parts = [
            self.acceptor.wake_at(),
            self.dialer.wake_at(),
            self.detector.wake_at(),
            self.uplink.wake_at(),
            self.detours.wake_at(),
            self.bridges.wake_at(),
        ];
        self.neighbours
            .iter()
            .map(Neighbour::wake_at)
            .chain(parts)
            .flatten()
            .min()
    }

    pub fn advance(&mut self, poll: &Poll, replicas: &mut Replicas) -> Report {
        let now = self.transport.now();
        // A closed descriptor whose number is in use again may never look ready.
        let must_check_all = self.acceptor.mend(now);
        let mut messages = Vec::new();
        self.admit_callers(poll, now, replicas);
        self.take_replies(poll, now, replicas);
        self.spread(replicas, None);
        let mut index = 0;
        while let Some(neighbour) = self.neighbours.get_mut(index) {
            let id = neighbour.id;
            if neighbour.is_ready(poll, now) || must_check_all {
                let end = self.listen_to(index, now, replicas, &mut messages);
                self.spread(replicas, Some(id));
                if let Some(end) = end {
                    self.part_from(index, end, now, replicas);
                    continue;
                }
            }
            index += 1;
        }
        self.bridges.retell(replicas);
        if replicas.own().joined().covers(self.me.world_size) {
            self.whole_since.get_or_insert(now);
        }
        let findings = self.detector.advance(&*self.transport, replicas);
        // A rank that stays finds another way into its tree. A goodbye has only this one.
        for (card, purpose) in self.detector.take_redials() {
            if self.is_leaving || purpose == Purpose::Bridge {
                self.dialer
                    .call(&*self.transport, &self.me, card, purpose, false);
            }
        }
        Report {
            messages,
            findings,
            wanted: self.call_out(now, replicas),
        }
    }

    pub fn send(&mut self, replicas: &mut Replicas) {
        let now = self.transport.now();
        self.spread(replicas, None);
        if std::mem::take(&mut self.has_new_cards) {
            let gone = replicas.own().gone();
            self.book.share(
                &self.me,
                self.fan_out,
                gone,
                self.is_leaving,
                &mut self.neighbours,
            );
        }
        if std::mem::take(&mut self.has_new_subtree) {
            let me = RankSet::of(self.me.rank);
            let subtree = self
                .neighbours
                .iter()
                .flat_map(|child| &child.subtree)
                .chain([&me])
                .collect();
            let parents = self
                .neighbours
                .iter_mut()
                .filter(|neighbour| neighbour.role == Role::Parent);
            parents.for_each(|parent| parent.owe_subtree(&subtree));
        }
        if self.is_leaving {
            self.bridges.remember(&self.me, replicas);
            self.neighbours.iter_mut().for_each(Neighbour::say_goodbye);
        }
        for neighbour in &mut self.neighbours {
            neighbour.update(replicas, now);
        }
    }

    /// `source` brought the news, so it is known to run.
    fn alert(&mut self, source: Option<LinkId>) {
        let now = self.transport.now();
        if self.detours.alert(now) {
            self.bridges.hurry(now);
            let others = self
                .neighbours
                .iter_mut()
                .filter(|neighbour| Some(neighbour.id) != source);
            others.for_each(Neighbour::doubt);
            // A child may now tell others of this rank, by a detour.
            self.is_rejoining |= self
                .neighbours
                .iter()
                .any(|neighbour| neighbour.role == Role::Child);
        }
    }

    fn spread(&mut self, replicas: &mut Replicas, source: Option<LinkId>) {
        if gossip::spread(replicas, &self.bridges, &mut self.neighbours, source) {
            self.alert(source);
        }
    }

    /// Passes a frame on, and says whether it was new. With no `source` it is this rank's own.
    pub fn broadcast(&mut self, frame: &Frame, source: Option<LinkId>) -> bool {
        let is_new =
            self.broadcasts
                .pass(frame, source, &mut self.neighbours, self.transport.now());
        if is_new && !matches!(frame, Frame::ShowStacks(_)) {
            self.alert(source);
        }
        is_new
    }

    fn admit_callers(&mut self, poll: &Poll, now: Instant, replicas: &mut Replicas) {
        let callee = Callee {
            me: &self.me,
            run: self.bridges.run(),
            neighbours: self.neighbours.len(),
            replicas,
        };
        let judge = |caller: &Introduction| match caller.purpose {
            Purpose::Witness | Purpose::Bridge
                if self.is_leaving && !self.detector.suspects(&caller.card) =>
            {
                Admission::Busy
            }
            _ => callee.judge(caller),
        };
        for (link, verdict) in self
            .acceptor
            .advance(&*self.transport, poll, &self.me, judge)
        {
            match verdict {
                Ok((card, purpose)) => {
                    let is_twin = |other: &Card| {
                        (other.rank, other.generation) == (card.rank, card.generation)
                            && !other.is(&card)
                    };
                    if card.generation == self.me.generation && self.neighbours().any(is_twin) {
                        replicas.own_mut().post(Fact::Conflict(two_claims(&card)));
                    }
                    self.add((link, *card, purpose), false, now);
                }
                Err(_)
                    if self
                        .whole_since
                        .is_some_and(|since| now - since >= ESTABLISHED) => {}
                Err(why) => replicas.own_mut().post(Fact::Conflict(why)),
            }
        }
    }

    fn take_replies(&mut self, poll: &Poll, now: Instant, replicas: &mut Replicas) {
        loop {
            let (me, run) = (&self.me, self.bridges.run());
            let introduce = |callee: &Card, purpose, is_looked_up: bool| {
                let is_member =
                    callee.rank != me.rank && replicas.own().joined().contains(callee.rank);
                Introduction {
                    card: me.clone(),
                    protocol: me.protocol,
                    purpose,
                    is_rejoining: self.is_rejoining && callee.rank != me.rank,
                    run,
                    needs_same_run: is_looked_up && is_member && run.is_some(),
                }
            };
            match self.dialer.advance(poll, now, &introduce) {
                None => return,
                Some(Reply::Welcomed(link, card, purpose)) => {
                    self.add((link, *card, purpose), true, now)
                }
                Some(Reply::Refused(why)) => {
                    replicas.own_mut().post(Fact::Conflict(why));
                    self.uplink.give_up();
                }
            }
        }
    }

    fn add(
        &mut self,
        (link, card, purpose): (Link, Card, Purpose),
        was_called: bool,
        now: Instant,
    ) {
        // The caller has seen the old connection break before we did.
        self.neighbours.retain(|old| {
            !(old.card.is(&card) && (old.purpose, old.was_called) == (purpose, was_called))
        });
        self.detector.monitor(&link, &card);
        self.links_made += 1;
        let mut new = Neighbour::new(
            &*self.transport,
            self.links_made,
            &self.me,
            (link, card, purpose),
            was_called,
        );
        new.queue(&Frame::Run(self.bridges.run()));
        self.wills.catch_up(&mut new);
        self.broadcasts.catch_up(&mut new, now);
        if matches!(new.role, Role::Parent | Role::Child) {
            self.book.learn(new.card.clone(), false);
            self.has_new_cards = true;
        }
        if new.role == Role::Parent {
            let me = self.me.rank;
            self.dialer
                .hang_up(|card, purpose| purpose == Purpose::Attach && card.rank < me);
            (self.has_new_subtree, self.is_rejoining) = (true, true);
        }
        self.neighbours.push(new);
        if purpose == Purpose::Adopt && !was_called {
            self.alert(Some(self.links_made));
        }
    }

    /// Takes all the frames that have come from one neighbour.
    fn listen_to(
        &mut self,
        index: usize,
        now: Instant,
        replicas: &mut Replicas,
        messages: &mut Vec<(LinkId, Frame)>,
    ) -> Option<End> {
        loop {
            let neighbour = &mut self.neighbours[index];
            let frame = match neighbour.receive(now) {
                Ok(frame) => frame?,
                Err(how) => return Some(End::Broken(how)),
            };
            let id = neighbour.id;
            match frame {
                Frame::Fact(fact) => gossip::post(replicas, neighbour.card.generation, fact),
                Frame::FactOf(generation, fact) if self.bridges.is_my_run(neighbour.run) => {
                    gossip::post(replicas, generation, fact)
                }
                Frame::FactOf(..) => {}
                Frame::Goodbye => {
                    let gone = Fact::Gone(RankSet::of(neighbour.card.rank));
                    gossip::post(replicas, neighbour.card.generation, gone);
                    return Some(End::Farewell);
                }
                Frame::Release => return Some(End::Farewell),
                Frame::Run(run) => {
                    neighbour.run = run;
                    gossip::settle_run(replicas, &mut self.bridges, &mut self.neighbours, index);
                }
                Frame::Subtree(ranks) if neighbour.role == Role::Child => {
                    (neighbour.subtree, self.has_new_subtree) = (Some(ranks), true);
                }
                Frame::LastWords(_) | Frame::KillCounts(_) => {
                    self.wills.amend(&neighbour.card, frame)
                }
                Frame::Cards(cards) => self.take_cards(cards.into_iter()),
                Frame::Peers(peers) => self.take_cards(
                    peers
                        .into_iter()
                        .map(|(card, protocol)| Card { protocol, ..card }),
                ),
                Frame::Survey { .. } | Frame::ShowStacks(_) | Frame::Query { .. } => {
                    messages.extend(self.broadcast(&frame, Some(id)).then_some((id, frame)));
                }
                Frame::Positions { .. } | Frame::Answers { .. } => messages.push((id, frame)),
                _ => return Some(End::Broken(Break::Other)),
            }
        }
    }

    fn take_cards(&mut self, cards: impl Iterator<Item = Card>) {
        let me = &self.me;
        for card in cards.filter(|card| {
            card.is_sound() && card.generation == me.generation && card.rank != me.rank
        }) {
            if self.book.learn(card, false) {
                self.has_new_cards = true;
                self.uplink.hurry();
            }
        }
    }

    fn part_from(&mut self, index: usize, end: End, now: Instant, replicas: &Replicas) {
        let neighbour = self.neighbours.remove(index);
        self.has_new_subtree |= neighbour.role == Role::Child;
        self.is_rejoining |= matches!(neighbour.role, Role::Parent | Role::Child);
        let End::Broken(how) = end else { return };
        if replicas.has_left(&neighbour.card) {
            return;
        }
        if self.is_leaving {
            self.bridges.leave_behind(&self.me, &neighbour.card);
            if neighbour.role == Role::Parent && neighbour.has_taken_farewell(how) {
                self.uplink.give_up();
            }
        }
        if let Some(parting) = neighbour.into_parting(how) {
            // If it is about to leave, this is how its goodbye gets here.
            if let Some(purpose) = parting.redial {
                self.dialer
                    .call(&*self.transport, &self.me, &parting.card, purpose, false);
            }
            self.detector.suspect(parting, now);
        }
    }

    fn call_out(&mut self, now: Instant, replicas: &Replicas) -> Vec<u32> {
        let mut turn = Turn {
            now,
            me: &self.me,
            fan_out: self.fan_out,
            is_leaving: self.is_leaving,
            replica: replicas.own(),
            book: &self.book,
            neighbours: &mut self.neighbours,
            transport: &*self.transport,
            dialer: &mut self.dialer,
            wanted: Vec::new(),
        };
        self.uplink.advance(&mut turn);
        self.detours.advance(&mut turn);
        self.bridges.advance(&mut turn);
        if self.is_leaving {
            Vec::new()
        } else {
            turn.wanted
        }
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        let bridging = self
            .dialer
            .calls()
            .filter(|(_, purpose, _)| *purpose == Purpose::Bridge);
        for card in self
            .neighbours
            .iter()
            .map(|neighbour| &neighbour.card)
            .chain(bridging.map(|(card, ..)| card))
        {
            self.bridges.leave_behind(&self.me, card);
        }
        self.bridges.hand_over(&self.me);
    }
}
