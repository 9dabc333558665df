//! Keeps a rank attached to a lower one: knows whom to try, whose card to ask for, and when.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::card::Card;
use super::dialer::{Answer, Dialer};
use super::replica::Replica;
use super::tree;
use crate::os::poll::Poll;

/// At start-up a rank waits this long for its own parent, so that the tree keeps its shape.
const PARENT_ONLY: Duration = Duration::from_secs(1);
const KNOWN_CARD_LIMIT: usize = 256;
const LOOKUPS_IN_A_ROUND: usize = 8;

pub struct Uplink {
    fan_out: u32,
    /// Cards of lower ranks.
    cards: BTreeMap<u32, Card>,
    dialer: Dialer,
    last_parent: Option<u32>,
    /// When the search began, or `None` while attached.
    searching_since: Option<Instant>,
    next_round: Option<Instant>,
}

/// The pause between tries grows with the wait: quick at first, and nearly free after a minute.
pub fn retry_pause(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_millis(2), Duration::from_secs(1))
}

impl Uplink {
    pub fn new(fan_out: u32, now: Instant) -> Self {
        Self {
            fan_out,
            cards: BTreeMap::new(),
            dialer: Dialer::default(),
            last_parent: None,
            searching_since: Some(now),
            next_round: Some(now),
        }
    }

    pub fn cards(&self) -> impl Iterator<Item = &Card> {
        self.cards.values()
    }

    /// Keeps a lower rank's card, and says whether it is news.
    pub fn learn(&mut self, card: &Card) -> bool {
        let is_news = self.cards.get(&card.rank) != Some(card);
        if is_news {
            self.cards.insert(card.rank, card.clone());
            if self.cards.len() > KNOWN_CARD_LIMIT {
                self.cards.pop_first();
            }
            self.next_round = self.searching_since;
        }
        is_news
    }

    pub fn search_again(&mut self, now: Instant) {
        self.searching_since = Some(now);
        self.next_round = Some(now);
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.dialer.watch(poll);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.dialer
            .wake_at()
            .into_iter()
            .chain(self.next_round)
            .min()
    }

    /// Goes on with the search. Ranks whose cards are missing, or may be stale, go to `wanted`.
    pub fn advance(
        &mut self,
        poll: &Poll,
        now: Instant,
        me: &Card,
        is_rejoining: bool,
        board: &Replica,
        wanted: &mut Vec<u32>,
    ) -> Option<Answer> {
        let waited = now.saturating_duration_since(self.searching_since?);
        if self.next_round.is_some_and(|at| now >= at) {
            self.cards.retain(|&rank, _| !board.gone().contains(rank));
            let mut ranks = tree::candidates(
                me.rank,
                self.fan_out,
                self.last_parent,
                self.cards.keys().copied(),
                board.gone(),
            );
            if self.last_parent.is_none() && waited < PARENT_ONLY {
                ranks.truncate(1);
            }
            self.dialer.extend(
                ranks
                    .iter()
                    .filter_map(|rank| self.cards.get(rank).cloned()),
            );
            // A card is sure once its rank has joined and it came along the lifeline.
            let is_unsure =
                |rank: &u32| self.last_parent.is_none() || !self.cards.contains_key(rank);
            wanted.extend(
                ranks
                    .iter()
                    .copied()
                    .filter(is_unsure)
                    .take(LOOKUPS_IN_A_ROUND),
            );
            self.next_round = (!ranks.is_empty()).then(|| now + retry_pause(waited));
        }
        let answer = self.dialer.advance(poll, now, me, is_rejoining)?;
        if let Answer::Welcomed(_, card) = &answer {
            self.last_parent = Some(card.rank);
        }
        (self.searching_since, self.next_round) = (None, None);
        Some(answer)
    }
}
