//! One rank's part of the lifeline: its door, its uplink, its neighbours and its suspects.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::card::{Card, Secret};
use super::dialer::{Answer, Dialer};
use super::door::Door;
use super::facts::{Fact, Position};
use super::frame::Frame;
use super::link::Break;
use super::neighbour::Neighbour;
use super::network::{self, NetworkOptions};
use super::replica::{Replica, Replicas};
use super::suspect::{Finding, Suspect};
use super::uplink::{Uplink, retry_pause};
use super::{RankSet, admission};
use crate::Result;
use crate::os::poll::Poll;
use crate::os::process;

/// A job that has been whole for this long keeps its lifeline when another claims one of its ranks.
const ESTABLISHED: Duration = Duration::from_secs(1);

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
}

pub struct Lifeline {
    pub(super) me: Card,
    unreachable: Duration,
    opened: Instant,
    door: Door,
    pub(super) uplink: Uplink,
    /// Calls whoever published a card for this same rank, to see whether it is alive.
    twin: Dialer,
    next_twin_check: Option<Instant>,
    pub(super) neighbours: Vec<Neighbour>,
    suspects: Vec<Suspect>,
    /// For each survey's origin, the neighbour that it came from.
    pub(super) survey_routes: BTreeMap<u32, u32>,
    whole_since: Option<Instant>,
    /// Whether others may know of this rank although it has no parent now.
    is_rejoining: bool,
    pub(super) is_leaving: bool,
}

impl Lifeline {
    pub fn open(
        rank: u32,
        world_size: u32,
        options: &NetworkOptions,
        replicas: &mut Replicas,
    ) -> Result<Self> {
        let generation = replicas.generation();
        let board = replicas.own_mut();
        let listener = network::listen(options, rank)?;
        let me = Card {
            rank,
            world_size,
            generation,
            token: Secret::random()?,
            answer: Secret::random()?,
            host: process::host_name(),
            network: process::network_identity().filter(|_| listener.is_on_loopback),
            port: listener.port,
            addresses: listener.addresses,
        };
        board.post(Fact::Joined(RankSet::of(rank)));
        let now = Instant::now();
        Ok(Self {
            me,
            unreachable: options.unreachable,
            opened: now,
            door: Door::new(listener.socket),
            uplink: Uplink::new(options.fan_out, now),
            twin: Dialer::default(),
            next_twin_check: Some(now),
            neighbours: Vec::new(),
            suspects: Vec::new(),
            survey_routes: BTreeMap::new(),
            whole_since: None,
            is_rejoining: false,
            is_leaving: false,
        })
    }

    pub fn card(&self) -> &Card {
        &self.me
    }

    /// Takes a card from the rendezvous. A stale one does no harm.
    pub fn learn(&mut self, card: Card) {
        if card.generation == self.me.generation && card.rank < self.me.rank {
            self.uplink.learn(&card);
        } else if card.generation == self.me.generation
            && card.rank == self.me.rank
            && card != self.me
        {
            self.twin.extend([card]);
        }
    }

    /// A neighbour whose host does not answer.
    pub fn unreachable(&self) -> Option<&Card> {
        self.suspects
            .iter()
            .find(|suspect| suspect.is_unreachable)
            .map(|suspect| &suspect.card)
    }

    /// Says goodbye to every neighbour, and to those that are about to come back.
    pub fn leave(&mut self) {
        self.is_leaving = true;
    }

    /// Whether every goodbye has been taken.
    pub fn has_left(&self) -> bool {
        self.is_leaving
            && self.neighbours.is_empty()
            && !self.suspects.iter().any(Suspect::may_return)
    }

    /// Adds the descriptors to wait for, and gives the time by which to call `advance` anyway.
    pub fn watch(&self, poll: &mut Poll) -> Option<Instant> {
        self.door.watch(poll);
        self.uplink.watch(poll);
        self.twin.watch(poll);
        self.neighbours
            .iter()
            .for_each(|neighbour| neighbour.watch(poll));
        self.suspects.iter().for_each(|suspect| suspect.watch(poll));
        let own = [
            self.door.wake_at(),
            self.uplink.wake_at(),
            self.twin.wake_at(),
            self.next_twin_check,
        ];
        let neighbours = self.neighbours.iter().map(Neighbour::wake_at);
        own.into_iter()
            .chain(neighbours)
            .flatten()
            .chain(self.suspects.iter().map(Suspect::wake_at))
            .min()
    }

    /// Reads what has come, into `board`. Call [`Lifeline::send`] afterwards.
    pub fn advance(&mut self, poll: &Poll, replicas: &mut Replicas) -> Vec<News> {
        let board = replicas.own_mut();
        let now = Instant::now();
        let mut news = Vec::new();
        self.admit_callers(poll, now, board);
        let mut index = 0;
        while index < self.neighbours.len() {
            self.neighbours[index].check_knock(now);
            match self.listen_to(index, poll, board, &mut news) {
                Ok(()) => index += 1,
                Err(how) => self.part_from(index, how, now, board),
            }
        }
        self.question_suspects(now, board, &mut news);
        self.call_out(poll, now, board, &mut news);
        if board.joined().covers(self.me.world_size) {
            self.whole_since.get_or_insert(now);
        }
        news
    }

    fn admit_callers(&mut self, poll: &Poll, now: Instant, board: &mut Replica) {
        let is_established = self
            .whole_since
            .is_some_and(|since| now - since >= ESTABLISHED);
        let callers = self
            .door
            .advance(poll, now, &self.me, |caller, is_rejoining| {
                admission::judge(&self.me, caller, is_rejoining, self.neighbours.len(), board)
            });
        for (link, verdict) in callers {
            let card = match verdict {
                Ok(card) => card,
                Err(_) if is_established => continue,
                Err(why) => {
                    board.post(Fact::Conflict(why));
                    continue;
                }
            };
            if self
                .neighbours
                .iter()
                .any(|neighbour| neighbour.card.rank == card.rank && neighbour.card != card)
            {
                board.post(Fact::Conflict(admission::two_claims(&card)));
            }
            // It has seen its old connection break before we did.
            self.neighbours.retain(|neighbour| neighbour.card != card);
            self.share_cards(std::slice::from_ref(&card));
            let known = self
                .uplink
                .cards()
                .chain(self.neighbours.iter().map(|neighbour| &neighbour.card));
            let lower = known
                .filter(|known| known.rank < card.rank)
                .cloned()
                .collect();
            let mut child = Neighbour::child(link, card);
            child.link.queue(&Frame::Cards(lower));
            self.add(child);
        }
    }

    fn add(&mut self, neighbour: Neighbour) {
        neighbour.link.keep_alive(self.unreachable);
        self.suspects
            .retain(|suspect| suspect.card != neighbour.card);
        self.neighbours.push(neighbour);
    }

    fn part_from(&mut self, index: usize, how: Break, now: Instant, board: &Replica) {
        let Neighbour {
            link,
            card,
            has_spoken,
            has_answered,
            ..
        } = self.neighbours.remove(index);
        self.is_rejoining = true;
        if card.rank < self.me.rank {
            self.uplink.search_again(now);
        }
        if has_spoken && !board.gone().contains(card.rank) {
            self.suspects.push(Suspect::new(
                card,
                &link,
                how,
                has_answered,
                self.unreachable,
                now,
            ));
        }
    }

    fn question_suspects(&mut self, now: Instant, board: &Replica, news: &mut Vec<News>) {
        self.suspects
            .retain(|suspect| !board.gone().contains(suspect.card.rank));
        self.suspects.retain_mut(|suspect| {
            let Some(finding) = suspect.advance(now, self.unreachable) else {
                return true;
            };
            let (rank, host) = (suspect.card.rank, suspect.card.host.clone());
            news.extend(match finding {
                Finding::Alive => None,
                Finding::Lost => Some(News::Lost {
                    generation: suspect.card.generation,
                    rank,
                    host,
                }),
                Finding::EndedUnseen => Some(News::EndedUnseen(rank, host)),
                Finding::Unreachable => Some(News::Unreachable(rank, host)),
            });
            finding == Finding::Unreachable
        });
    }

    fn call_out(&mut self, poll: &Poll, now: Instant, board: &mut Replica, news: &mut Vec<News>) {
        let mut wanted = Vec::new();
        let answer =
            self.uplink
                .advance(poll, now, &self.me, self.is_rejoining, board, &mut wanted);
        for answer in answer
            .into_iter()
            .chain(self.twin.advance(poll, now, &self.me, false))
        {
            match answer {
                Answer::Welcomed(link, card) => {
                    self.share_cards(std::slice::from_ref(&card));
                    self.add(Neighbour::parent(link, *card));
                }
                Answer::Refused(why) => board.post(Fact::Conflict(why)),
            }
        }
        if self.next_twin_check.is_some_and(|at| now >= at) {
            wanted.push(self.me.rank);
            let pause = retry_pause(now - self.opened) * 8;
            self.next_twin_check = self.whole_since.is_none().then(|| now + pause);
        }
        if !wanted.is_empty() && !self.is_leaving {
            news.push(News::Wanted(wanted));
        }
    }
}
