//! Asks every rank, and merges equal answers on the way back, in bounded memory and time.
//!
//! The asker repeats its question, with the ranks that it has heard from, until it has heard from
//! all or its time is up. Each round lays new routes, so a rank that stops in between hides nobody.
//! It may import `wire` and `overlay`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::overlay::{LinkId, Neighbour};
use super::wire::{FRAME_LIMIT, Frame, RankSet};
use crate::{Error, Result};

/// The most bytes in a question.
pub const QUESTION_LIMIT: usize = 16 << 10;
/// The most bytes in one item of an answer.
pub const ITEM_LIMIT: usize = FRAME_LIMIT / 4;
/// The most bytes in all the items of a merged answer, with their ranks.
pub const ANSWERS_LIMIT: usize = 3 * FRAME_LIMIT;
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const OPEN_LIMIT: usize = 16;
const FIRST_ROUND: Duration = Duration::from_millis(250);
const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// A rank gathers answers for longer each time, so that an item crosses a connection seldom.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueryId(pub(super) u64);

/// What the asker gets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Answers {
    /// Each different item with the ranks that gave it, in the order of the bytes.
    pub items: Vec<(Vec<u8>, RankSet)>,
    /// The ranks of the job that did not answer in time, including any that never joined or left.
    pub unanswered: RankSet,
    /// The ranks with an item that did not fit.
    pub cut: RankSet,
}

#[derive(Default)]
struct Merged {
    items: BTreeMap<Vec<u8>, RankSet>,
    size: usize,
    answered: RankSet,
    cut: RankSet,
}

fn size_of_item(item: &[u8], ranks: &RankSet) -> usize {
    item.len() + 5 + ranks.size()
}

impl Merged {
    fn absorb(
        &mut self,
        items: impl IntoIterator<Item = (Vec<u8>, RankSet)>,
        answered: &RankSet,
        cut: &RankSet,
    ) {
        for (item, ranks) in items {
            let known = self.items.get(&item);
            let all: RankSet = known.into_iter().chain([&ranks]).collect();
            let size = self.size - known.map_or(0, |known| size_of_item(&item, known))
                + size_of_item(&item, &all);
            if item.len() > ITEM_LIMIT || size > ANSWERS_LIMIT {
                self.cut.absorb(&ranks);
            } else {
                self.size = size;
                self.items.insert(item, all);
            }
        }
        self.answered.absorb(answered);
        self.cut.absorb(cut);
    }

    fn is_empty(&self) -> bool {
        self.items.is_empty() && self.answered.is_empty()
    }

    /// Word that a rank has answered comes after all its items.
    fn send(self, QueryId(id): QueryId, route: &mut Neighbour) {
        let (mut items, mut size) = (Vec::new(), 0);
        for (item, ranks) in self.items {
            if size > FRAME_LIMIT / 4 {
                let (items, answered, cut) = (
                    std::mem::take(&mut items),
                    RankSet::default(),
                    RankSet::default(),
                );
                route.queue(&Frame::Answers {
                    id,
                    items,
                    answered,
                    cut,
                });
                size = 0;
            }
            size += size_of_item(&item, &ranks);
            items.push((item, ranks));
        }
        route.queue(&Frame::Answers {
            id,
            items,
            answered: self.answered,
            cut: self.cut,
        });
    }
}

enum Part {
    Asker { question: Vec<u8> },
    Relay { route: LinkId },
}

struct Query {
    part: Part,
    round: u32,
    deadline: Instant,
    /// This rank's answer, kept for a later round.
    own: Option<Vec<Vec<u8>>>,
    /// For the asker all answers, and for a relay those not sent yet.
    merged: Merged,
    /// When the next round, or the next batch, may go.
    next: Instant,
    pause: Duration,
}

/// A question for this rank's owner.
pub struct Question {
    pub id: QueryId,
    pub question: Vec<u8>,
    pub deadline: Instant,
}

pub struct Queries {
    rank: u32,
    open: BTreeMap<QueryId, Query>,
    questions: Vec<Question>,
    wake_at: Option<Instant>,
}

impl Queries {
    pub fn new(rank: u32) -> Self {
        Self {
            rank,
            open: BTreeMap::new(),
            questions: Vec::new(),
            wake_at: None,
        }
    }

    fn open(
        &mut self,
        id: QueryId,
        part: Part,
        question: &[u8],
        limit: Duration,
        now: Instant,
    ) -> Result<()> {
        if question.len() > QUESTION_LIMIT {
            let length = question.len();
            return Err(Error::invalid(format!(
                "a question of {length} bytes is too long; the most is {QUESTION_LIMIT}"
            )));
        }
        if self.open.len() >= OPEN_LIMIT {
            // A relay is not told when the asker has all that it needs.
            let relayed = self
                .open
                .iter()
                .filter(|(_, query)| matches!(query.part, Part::Relay { .. }));
            let Some((&stalest, _)) = relayed.min_by_key(|(_, query)| query.next) else {
                return Err(Error::invalid(format!(
                    "{OPEN_LIMIT} questions are open already; wait for their answers"
                )));
            };
            self.open.remove(&stalest);
        }
        let pause = if matches!(part, Part::Asker { .. }) {
            FIRST_ROUND
        } else {
            FIRST_PAUSE
        };
        let (deadline, merged) = (now + limit.min(TIME_LIMIT), Merged::default());
        self.open.insert(
            id,
            Query {
                part,
                round: 0,
                deadline,
                own: None,
                merged,
                next: now,
                pause,
            },
        );
        self.questions.push(Question {
            id,
            question: question.to_vec(),
            deadline,
        });
        self.wake_at = Some(now);
        Ok(())
    }

    pub fn ask(
        &mut self,
        id: QueryId,
        question: Vec<u8>,
        limit: Duration,
        now: Instant,
    ) -> Result<()> {
        self.open(
            id,
            Part::Asker {
                question: question.clone(),
            },
            &question,
            limit,
            now,
        )
    }

    /// Takes this rank's answer. A second one, or a late one, counts for nothing.
    pub fn answer(&mut self, id: QueryId, items: Vec<Vec<u8>>, now: Instant) {
        if let Some(query) = self.open.get_mut(&id).filter(|query| query.own.is_none()) {
            query.own = Some(items);
            query.merge_own(self.rank);
            self.wake_at = Some(now);
        }
    }

    /// Takes a `Query` that came for the first time, or `Answers`.
    pub fn receive(&mut self, frame: Frame, source: LinkId, now: Instant) {
        match frame {
            Frame::Query {
                id,
                round,
                limit_ms,
                question,
                answered,
            } => {
                let (id, route) = (QueryId(id), || Part::Relay { route: source });
                if !self.open.contains_key(&id) {
                    let _ = self.open(
                        id,
                        route(),
                        &question,
                        Duration::from_millis(limit_ms.into()),
                        now,
                    );
                }
                if let Some(query) = self.open.get_mut(&id).filter(|query| round > query.round) {
                    (query.part, query.round) = (route(), round);
                    if !answered.contains(self.rank) {
                        query.merge_own(self.rank);
                    }
                }
            }
            Frame::Answers {
                id,
                items,
                answered,
                cut,
            } => {
                if let Some(query) = self.open.get_mut(&QueryId(id)) {
                    query.merged.absorb(items, &answered, &cut);
                }
            }
            _ => {}
        }
    }

    pub fn take_questions(&mut self) -> Vec<Question> {
        std::mem::take(&mut self.questions)
    }

    /// The answers to this rank's own questions that are complete, or whose time is up.
    pub fn conclude(
        &mut self,
        present: impl Fn() -> RankSet,
        world_size: u32,
        now: Instant,
    ) -> Vec<(QueryId, Answers)> {
        let mut concluded = Vec::new();
        self.open.retain(|&id, query| {
            let is_asker = matches!(query.part, Part::Asker { .. });
            let is_over = now >= query.deadline
                || (is_asker && present().without(&query.merged.answered).is_empty());
            if is_over && is_asker {
                let Merged {
                    items,
                    answered,
                    cut,
                    ..
                } = std::mem::take(&mut query.merged);
                let unanswered = RankSet::all(world_size).without(&answered);
                concluded.push((
                    id,
                    Answers {
                        items: items.into_iter().collect(),
                        unanswered,
                        cut,
                    },
                ));
            }
            !is_over
        });
        self.wake_at = None;
        concluded
    }

    /// Sends the answers that are due, and gives the rounds that are due to be broadcast.
    pub fn send(&mut self, neighbours: &mut [Neighbour], now: Instant) -> Vec<Frame> {
        let mut rounds = Vec::new();
        for (&id, query) in self.open.iter_mut().filter(|(_, query)| now >= query.next) {
            let longest_pause = match &query.part {
                Part::Asker { question } => {
                    query.round += 1;
                    rounds.push(Frame::Query {
                        id: id.0,
                        round: query.round,
                        limit_ms: query.deadline.saturating_duration_since(now).as_millis() as u32,
                        question: question.clone(),
                        answered: query.merged.answered.clone(),
                    });
                    LONGEST_ROUND
                }
                Part::Relay { .. } if query.merged.is_empty() => continue,
                Part::Relay { route } => {
                    let route = neighbours
                        .iter_mut()
                        .find(|neighbour| neighbour.id == *route);
                    if let Some(route) =
                        route.filter(|route| route.is_keeping_up() && !route.is_silent(now))
                    {
                        std::mem::take(&mut query.merged).send(id, route);
                    }
                    LONGEST_PAUSE
                }
            };
            query.next = now + query.pause;
            query.pause = (query.pause * 2).min(longest_pause);
        }
        rounds
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let due = |query: &Query| match query.part {
            Part::Relay { .. } if query.merged.is_empty() => query.deadline,
            _ => query.deadline.min(query.next),
        };
        self.open.values().map(due).chain(self.wake_at).min()
    }
}

impl Query {
    fn merge_own(&mut self, rank: u32) {
        if let Some(items) = &self.own {
            let me = RankSet::of(rank);
            self.merged.absorb(
                items.iter().map(|item| (item.clone(), me.clone())),
                &me,
                &RankSet::default(),
            );
        }
    }
}
