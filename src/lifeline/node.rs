//! One rank's lifeline as its owner sees it: the overlay, and the questions that travel over it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::detector::Finding;
use super::news::News;
use super::overlay::{LinkId, Memory, Mesh};
use super::query::{Queries, QueryId};
use super::replica::Replicas;
use super::transport::{NetworkOptions, Tcp, Transport};
use super::wire::{Card, Frame, KillCounts, LastWords, Position, RankSet};
use crate::Result;
use crate::os::fork::PerProcess;
use crate::os::poll::Poll;

static MEMORY: PerProcess<Memory> = PerProcess::new();

pub struct Lifeline {
    transport: Arc<dyn Transport>,
    mesh: Mesh,
    queries: Queries,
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
        Ok(Self {
            mesh: Mesh::open(
                transport.clone(),
                memory,
                rank,
                world_size,
                options,
                replicas,
            )?,
            queries: Queries::new(rank),
            transport,
        })
    }

    pub fn card(&self) -> &Card {
        self.mesh.card()
    }

    /// A random number that the ranks of one run share, once they have joined rank 0. It opens nothing.
    pub fn run(&self) -> Option<u64> {
        self.mesh.run()
    }

    /// The rank at the other end of each connection.
    pub fn neighbours(&self) -> impl Iterator<Item = &Card> {
        self.mesh.neighbours()
    }

    /// Takes a card from the rendezvous. A stale one does no harm. Call `advance` afterwards.
    pub fn learn(&mut self, card: Card) {
        self.mesh.learn(card);
    }

    /// A neighbour, in this guard or an earlier one, whose host does not answer.
    pub fn unreachable(&self) -> Option<&Card> {
        self.mesh.unreachable()
    }

    /// Says goodbye to every neighbour, and to those that are about to come back.
    pub fn leave(&mut self) {
        self.mesh.leave();
    }

    /// Whether every goodbye has been taken.
    pub fn has_left(&self) -> bool {
        self.mesh.has_left()
    }

    /// What the neighbours are to say if this rank is lost. Call `send` afterwards.
    pub fn set_last_words(&mut self, words: Option<LastWords>) {
        self.mesh.amend_will(Frame::LastWords(words.map(Box::new)));
    }

    /// What they are to compare if it is lost with no words.
    pub fn set_kill_counts(&mut self, counts: KillCounts) {
        self.mesh.amend_will(Frame::KillCounts(counts));
    }

    pub fn start_survey(&mut self, number: u32) {
        let origin = self.card().rank;
        self.mesh.broadcast(&Frame::Survey { origin, number }, None);
    }

    pub fn answer_survey(&mut self, origin: u32, number: u32, positions: Vec<Position>) {
        self.mesh.reply(
            &Frame::Survey { origin, number },
            &Frame::Positions {
                origin,
                number,
                positions,
            },
        );
    }

    pub fn ask_for_stacks(&mut self, ranks: RankSet) {
        self.mesh.broadcast(&Frame::ShowStacks(ranks), None);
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
        self.mesh.hurry();
    }

    /// Adds the descriptors to wait for, and gives the time by which to call `advance` anyway.
    pub fn watch(&self, poll: &mut Poll) -> Option<Instant> {
        self.mesh
            .watch(poll)
            .into_iter()
            .chain(self.queries.wake_at())
            .min()
    }

    /// Reads what has come, into `replicas`. Call [`Lifeline::send`] afterwards.
    pub fn advance(&mut self, poll: &Poll, replicas: &mut Replicas) -> Vec<News> {
        let (report, now) = (self.mesh.advance(poll, replicas), self.transport.now());
        let messages = report.messages.into_iter();
        let mut news: Vec<_> = messages
            .filter_map(|(source, frame)| self.take_message(frame, source, now))
            .collect();
        for (finding, card) in report.findings {
            let (generation, rank, host) = (card.generation, card.rank, card.host.clone());
            news.extend(match finding {
                Finding::Alive => None,
                Finding::Lost => Some(News::Lost {
                    generation,
                    rank,
                    host,
                    death: self.mesh.open_will(&card),
                }),
                Finding::EndedUnseen => Some(News::EndedUnseen(rank, host)),
                Finding::Unreachable => Some(News::Unreachable(rank, host)),
            });
        }
        news.extend((!report.wanted.is_empty()).then_some(News::Wanted(report.wanted)));
        let questions = self.queries.take_questions().into_iter();
        news.extend(questions.map(|asked| News::Question {
            id: asked.id,
            question: asked.question,
            deadline: asked.deadline,
        }));
        let world_size = self.card().world_size;
        let concluded = self
            .queries
            .conclude(|| replicas.present(), world_size, now);
        news.extend(
            concluded
                .into_iter()
                .map(|(id, answers)| News::Answers { id, answers }),
        );
        news
    }

    /// Sends what is new in `replicas`.
    pub fn send(&mut self, replicas: &mut Replicas) {
        for round in self.queries.send(self.mesh.routes(), self.transport.now()) {
            self.mesh.broadcast(&round, None);
        }
        self.mesh.send(replicas);
    }

    fn take_message(&mut self, frame: Frame, source: LinkId, now: Instant) -> Option<News> {
        let me = self.card().rank;
        match frame {
            Frame::Survey { origin, number } => return Some(News::Survey { origin, number }),
            Frame::ShowStacks(ranks) => return ranks.contains(me).then_some(News::ShowStacks),
            Frame::Positions {
                origin,
                number,
                positions,
            } if origin == me => return Some(News::Positions { number, positions }),
            Frame::Positions {
                origin,
                number,
                positions,
            } => self.answer_survey(origin, number, positions),
            frame => self.queries.receive(frame, source, now),
        }
        None
    }
}
