//! One rank's part of the lifeline. It owns the other parts, and passes frames and news among them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::detector::{Detector, Finding};
use super::overlay::{
    self, Book, Bridges, Broadcasts, Callee, Detours, LinkId, Memory, Neighbour, Role, Turn, Uplink,
};
use super::query::{Answers, Queries, QueryId, Question};
use super::replica::{ALL_TOPICS, Replicas, Topic};
use super::transport::{
    Acceptor, Admission, Break, Dialer, Link, NetworkOptions, Reply, Tcp, Transport,
};
use super::wire::{Card, Fact, Frame, Introduction, PROTOCOL, Position, Purpose, RankSet, Secret};
use crate::Result;
use crate::os::fork::PerProcess;
use crate::os::poll::Poll;

/// A job that has been whole for this long keeps its lifeline when another claims one of its ranks.
const ESTABLISHED: Duration = Duration::from_secs(1);

static MEMORY: PerProcess<Memory> = PerProcess::new();

/// What [`Lifeline::advance`] found. A rank comes with its host.
#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// The rank is not yet among those gone, so that the owner can post its cause first.
    Lost {
        generation: u32,
        rank: u32,
        host: String,
    },
    EndedUnseen(u32, String),
    Unreachable(u32, String),
    /// Look these ranks' cards up, and pass them to [`Lifeline::learn`].
    Wanted(Vec<u32>),
    /// Answer with [`Lifeline::answer_survey`].
    Survey {
        origin: u32,
        number: u32,
    },
    Positions {
        number: u32,
        positions: Vec<Position>,
    },
    ShowStacks,
    /// Answer with [`Lifeline::answer`], in this turn or a later one. The asker stops waiting at
    /// `deadline`, and the way back takes up to 40 ms for each hop.
    Question {
        id: QueryId,
        question: Vec<u8>,
        deadline: Instant,
    },
    /// The outcome of [`Lifeline::ask`].
    Answers {
        id: QueryId,
        answers: Answers,
    },
}

/// Why a connection is over.
enum End {
    Farewell,
    Broken(Break),
}

pub struct Lifeline {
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
    queries: Queries,
    whole_since: Option<Instant>,
    /// Whether the neighbours are due new cards, and the parents a new subtree.
    has_new_cards: bool,
    has_new_subtree: bool,
    /// Whether others may know of this rank although it has no parent now.
    is_rejoining: bool,
    is_leaving: bool,
}

impl Lifeline {
    /// Drop the process's last lifeline first, as it leaves this one the ranks to bridge to.
    pub fn open(
        rank: u32,
        world_size: u32,
        options: &NetworkOptions,
        replicas: &mut Replicas,
    ) -> Result<Self> {
        Self::open_on(
            Arc::new(Tcp),
            MEMORY.get().clone(),
            rank,
            world_size,
            options,
            replicas,
        )
    }

    pub(super) fn open_on(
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
            bridges: Bridges::new(&me, memory, transport.random()?),
            broadcasts: Broadcasts::default(),
            detector: Detector::new(options.unreachable),
            queries: Queries::new(rank),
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

    /// A random number that the ranks of one run share, once they have joined rank 0. It opens nothing.
    pub fn run(&self) -> Option<u64> {
        self.bridges.run().map(|run| run.0[0])
    }

    /// The rank at the other end of each connection.
    pub fn neighbours(&self) -> impl Iterator<Item = &Card> {
        self.neighbours.iter().map(|neighbour| &neighbour.card)
    }

    /// Takes a card from the rendezvous. A stale one does no harm. Call `advance` afterwards.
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

    /// A neighbour, in this guard or an earlier one, whose host does not answer.
    pub fn unreachable(&self) -> Option<&Card> {
        self.detector
            .unreachable()
            .find(|card| card.generation <= self.me.generation)
    }

    /// Says goodbye to every neighbour, and to those that are about to come back.
    pub fn leave(&mut self) {
        (self.is_leaving, self.has_new_cards) = (true, true);
    }

    /// Whether every goodbye has been taken.
    pub fn has_left(&self) -> bool {
        self.is_leaving && self.neighbours.is_empty() && !self.detector.awaits_a_return()
    }

    pub fn start_survey(&mut self, number: u32) {
        let origin = self.me.rank;
        self.broadcast(&Frame::Survey { origin, number }, None);
    }

    pub fn answer_survey(&mut self, origin: u32, number: u32, positions: Vec<Position>) {
        let route = self.broadcasts.source_of(&Frame::Survey { origin, number });
        if let Some(route) = self
            .neighbours
            .iter_mut()
            .find(|neighbour| Some(neighbour.id) == route)
        {
            route.queue(&Frame::Positions {
                origin,
                number,
                positions,
            });
        }
    }

    pub fn ask_for_stacks(&mut self, ranks: RankSet) {
        self.broadcast(&Frame::ShowStacks(ranks), None);
    }

    /// Asks every rank, this one and those in nearby guards too. [`News::Answers`] comes when all
    /// that are present have answered, or after `limit`.
    pub fn ask(&mut self, question: Vec<u8>, limit: Duration) -> Result<QueryId> {
        let id = QueryId(self.transport.random()?.0[0]);
        self.queries
            .ask(id, question, limit, self.transport.now())?;
        Ok(id)
    }

    /// Answers a [`News::Question`]. Items with the same bytes merge, across all ranks.
    pub fn answer(&mut self, id: QueryId, items: Vec<Vec<u8>>) {
        self.queries.answer(id, items, self.transport.now());
    }

    /// Has the next `send` hold nothing back for a batch.
    pub fn hurry(&mut self) {
        self.neighbours.iter_mut().for_each(Neighbour::hurry);
    }

    /// Adds the descriptors to wait for, and gives the time by which to call `advance` anyway.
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
            self.queries.wake_at(),
        ];
        self.neighbours
            .iter()
            .map(Neighbour::wake_at)
            .chain(parts)
            .flatten()
            .min()
    }

    /// Reads what has come, into `replicas`. Call [`Lifeline::send`] afterwards.
    pub fn advance(&mut self, poll: &Poll, replicas: &mut Replicas) -> Vec<News> {
        let now = self.transport.now();
        // A closed descriptor whose number is in use again may never look ready.
        let must_check_all = self.acceptor.mend(now);
        let mut news = Vec::new();
        self.admit_callers(poll, now, replicas);
        self.take_replies(poll, now, replicas);
        self.spread(replicas, None);
        let mut index = 0;
        while let Some(neighbour) = self.neighbours.get_mut(index) {
            let id = neighbour.id;
            if neighbour.is_ready(poll, now) || must_check_all {
                let end = self.listen_to(index, replicas, &mut news);
                self.spread(replicas, Some(id));
                if let Some(end) = end {
                    self.part_from(index, end, now, replicas);
                    continue;
                }
            }
            index += 1;
        }
        self.bridges.retell(replicas);
        for (finding, card) in self.detector.advance(&*self.transport, replicas) {
            let Card {
                generation,
                rank,
                host,
                ..
            } = card;
            news.extend(match finding {
                Finding::Alive => None,
                Finding::Lost => Some(News::Lost {
                    generation,
                    rank,
                    host,
                }),
                Finding::EndedUnseen => Some(News::EndedUnseen(rank, host)),
                Finding::Unreachable => Some(News::Unreachable(rank, host)),
            });
        }
        news.extend(self.call_out(now, replicas));
        self.report_queries(now, replicas, &mut news);
        if replicas.own().joined().covers(self.me.world_size) {
            self.whole_since.get_or_insert(now);
        }
        news
    }

    /// Sends what is new in `replicas`.
    pub fn send(&mut self, replicas: &mut Replicas) {
        let now = self.transport.now();
        self.spread(replicas, None);
        for round in self.queries.send(&mut self.neighbours, now) {
            self.broadcast(&round, None);
        }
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
            self.bridges.remember(&self.me, replicas.own());
            self.neighbours.iter_mut().for_each(Neighbour::say_goodbye);
        }
        for neighbour in &mut self.neighbours {
            neighbour.update(replicas, now);
        }
    }

    fn alert(&mut self) {
        let now = self.transport.now();
        if self.detours.alert(now) {
            self.bridges.hurry(now);
        }
        // A child may now tell others of this rank, by a detour.
        self.is_rejoining |= !self.neighbours.is_empty();
    }

    fn broadcast(&mut self, frame: &Frame, source: Option<LinkId>) -> bool {
        let is_new =
            self.broadcasts
                .pass(frame, source, &mut self.neighbours, self.transport.now());
        if is_new && !matches!(frame, Frame::ShowStacks(_)) {
            self.alert();
        }
        is_new
    }

    /// Owes the replicas' changes to every neighbour but the one that they came from.
    fn spread(&mut self, replicas: &mut Replicas, source: Option<LinkId>) {
        for (generation, replica) in replicas.all_mut() {
            let changes = replica.take_changes();
            if changes == 0 {
                continue;
            }
            if replica.cause().is_some()
                || !replica.signalled().is_empty()
                || changes & Topic::Stop.bit() != 0
            {
                self.alert();
            }
            for neighbour in &mut self.neighbours {
                let is_for_it =
                    generation == self.me.generation || self.bridges.is_my_run(neighbour.run);
                if is_for_it && Some(neighbour.id) != source {
                    neighbour.owe(generation, changes);
                }
            }
        }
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
                        replicas
                            .own_mut()
                            .post(Fact::Conflict(overlay::two_claims(&card)));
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
            self.alert();
        }
    }

    /// Takes all the frames that have come from one neighbour.
    fn listen_to(
        &mut self,
        index: usize,
        replicas: &mut Replicas,
        news: &mut Vec<News>,
    ) -> Option<End> {
        loop {
            let neighbour = &mut self.neighbours[index];
            let frame = match neighbour.receive() {
                Ok(frame) => frame?,
                Err(how) => return Some(End::Broken(how)),
            };
            let (
                id,
                Card {
                    rank, generation, ..
                },
            ) = (neighbour.id, &neighbour.card);
            let mut post = |generation, fact| {
                replicas
                    .of_mut(generation)
                    .map(|replica| replica.post(fact))
            };
            match frame {
                Frame::Fact(fact) => _ = post(*generation, fact),
                Frame::FactOf(generation, fact) if self.bridges.is_my_run(neighbour.run) => {
                    _ = post(generation, fact)
                }
                Frame::FactOf(..) => {}
                Frame::Goodbye => {
                    post(*generation, Fact::Gone(RankSet::of(*rank)));
                    return Some(End::Farewell);
                }
                Frame::Release => return Some(End::Farewell),
                Frame::Run(run) => self.take_run(index, run, replicas),
                Frame::Subtree(ranks) if neighbour.role == Role::Child => {
                    (neighbour.subtree, self.has_new_subtree) = (Some(ranks), true);
                }
                Frame::Cards(cards) => self.take_cards(cards.into_iter()),
                Frame::Peers(peers) => self.take_cards(
                    peers
                        .into_iter()
                        .map(|(card, protocol)| Card { protocol, ..card }),
                ),
                Frame::Survey { .. } | Frame::ShowStacks(_) | Frame::Query { .. }
                    if !self.broadcast(&frame, Some(id)) => {}
                Frame::Survey { origin, number } => news.push(News::Survey { origin, number }),
                Frame::ShowStacks(ranks) => {
                    news.extend(ranks.contains(self.me.rank).then_some(News::ShowStacks))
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
                Frame::Query { .. } | Frame::Answers { .. } => {
                    self.queries.receive(frame, id, self.transport.now())
                }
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

    /// The run's id spreads from parent to child, and to any rank of the guard that has none.
    fn take_run(&mut self, index: usize, run: Option<Secret>, replicas: &Replicas) {
        let (neighbour, mine) = (&mut self.neighbours[index], self.bridges.run());
        neighbour.run = run;
        let is_adopted = run.is_some()
            && run != mine
            && (neighbour.role == Role::Parent
                || (neighbour.role == Role::Child && mine.is_none()));
        let id = neighbour.id;
        if is_adopted {
            self.bridges.join_run(run);
        }
        for neighbour in self
            .neighbours
            .iter_mut()
            .filter(|other| is_adopted || other.id == id)
        {
            if is_adopted {
                neighbour.queue(&Frame::Run(run));
            }
            if self.bridges.is_my_run(neighbour.run) {
                replicas
                    .others()
                    .for_each(|(generation, _)| neighbour.owe(generation, ALL_TOPICS));
            } else if neighbour.role == Role::Bridge {
                neighbour.release();
            }
        }
    }

    fn part_from(&mut self, index: usize, end: End, now: Instant, replicas: &Replicas) {
        let neighbour = self.neighbours.remove(index);
        self.has_new_subtree |= neighbour.role == Role::Child;
        self.is_rejoining = true;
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
        let redial = neighbour.was_called.then_some(neighbour.purpose);
        if let Some(parting) = neighbour.into_parting(how) {
            // If it is about to leave, this is how its goodbye gets here.
            if let Some(purpose) = redial {
                self.dialer
                    .call(&*self.transport, &self.me, &parting.card, purpose, false);
            }
            self.detector.suspect(parting, now);
        }
    }

    fn call_out(&mut self, now: Instant, replicas: &Replicas) -> Option<News> {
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
        (!turn.wanted.is_empty() && !self.is_leaving).then_some(News::Wanted(turn.wanted))
    }

    fn report_queries(&mut self, now: Instant, replicas: &Replicas, news: &mut Vec<News>) {
        let questions = self.queries.take_questions().into_iter();
        news.extend(questions.map(
            |Question {
                 id,
                 question,
                 deadline,
             }| News::Question {
                id,
                question,
                deadline,
            },
        ));
        let concluded = self
            .queries
            .conclude(|| replicas.present(), self.me.world_size, now);
        news.extend(
            concluded
                .into_iter()
                .map(|(id, answers)| News::Answers { id, answers }),
        );
    }
}

impl Drop for Lifeline {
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
