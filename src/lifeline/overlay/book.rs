//! The cards that a rank knows of its own guard, and those that it passes on.
//!
//! With them the tree mends, and goes round one silent rank, even when the rendezvous is gone.

use std::collections::BTreeMap;

use super::neighbour::{Neighbour, Role};
use super::tree;
use crate::lifeline::wire::{Card, RankSet};

/// Room for all grandchildren at the largest fan-out.
const CARD_LIMIT: usize = 4500;
/// Every rank knows this many of the lowest, which is more than most hosts have.
const LOWEST_SHARED: usize = 10;
/// A rank that leaves passes on this many.
const PARTING_SHARED: usize = 128;

pub struct Entry {
    pub card: Card,
    /// It came from the rendezvous, not along the lifeline, so it may be another run's.
    pub is_looked_up: bool,
}

#[derive(Default)]
pub struct Book(BTreeMap<u32, Entry>);

impl Book {
    pub fn get(&self, rank: u32) -> Option<&Entry> {
        self.0.get(&rank)
    }

    /// The card, if it came along the lifeline.
    pub fn sure(&self, rank: u32) -> Option<&Card> {
        self.get(rank)
            .filter(|entry| !entry.is_looked_up)
            .map(|entry| &entry.card)
    }

    /// The known ranks below `rank` that are not gone, the lowest first.
    pub fn below(&self, rank: u32, gone: &RankSet) -> impl Iterator<Item = u32> {
        self.0
            .range(..rank)
            .map(|(&rank, _)| rank)
            .filter(|&rank| !gone.contains(rank))
    }

    /// Keeps a card, and says whether it is news.
    pub fn learn(&mut self, mut card: Card, is_looked_up: bool) -> bool {
        match self.get(card.rank) {
            Some(known) if known.card.is(&card) => {
                if card.protocol <= known.card.protocol && (is_looked_up || !known.is_looked_up) {
                    return false;
                }
                // The first release drops the protocol from the cards that it passes on.
                card.protocol = card.protocol.max(known.card.protocol);
            }
            Some(known) if is_looked_up && !known.is_looked_up => return false,
            _ => {}
        }
        self.0.insert(card.rank, Entry { card, is_looked_up });
        if self.0.len() > CARD_LIMIT {
            self.0.pop_last();
        }
        true
    }

    /// Tells each neighbour of the ranks that it would need if this one left or fell silent.
    pub fn share(
        &self,
        me: &Card,
        fan_out: u32,
        gone: &RankSet,
        is_leaving: bool,
        neighbours: &mut [Neighbour],
    ) {
        let in_role = |role| {
            let ranks = neighbours.iter().filter(|neighbour| neighbour.role == role);
            ranks
                .map(|neighbour| neighbour.card.rank)
                .collect::<Vec<_>>()
        };
        let (parents, children) = (in_role(Role::Parent), in_role(Role::Child));
        let is_root = RankSet::all(me.rank).without(gone).is_empty();
        let lowest = if is_leaving {
            PARTING_SHARED
        } else {
            LOWEST_SHARED
        };
        for neighbour in neighbours {
            let rank = neighbour.card.rank;
            let ranks: Vec<_> = match neighbour.role {
                Role::Parent => children.clone(),
                Role::Child => (self.below(rank, gone).take(lowest))
                    .chain(tree::ancestors(me.rank, fan_out))
                    .chain(tree::witness(rank, me.world_size, fan_out))
                    .chain(
                        parents
                            .iter()
                            .chain(children.iter().filter(|_| is_root))
                            .copied(),
                    )
                    .collect(),
                Role::Witness | Role::Bridge => continue,
            };
            neighbour.offer_cards(ranks.into_iter().filter_map(|rank| self.sure(rank)));
        }
    }
}
