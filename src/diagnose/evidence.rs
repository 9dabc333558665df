//! All that was learnt by asking a job, before anything is concluded from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::item::{Item, Progress};
use crate::inspect::Stage;
use crate::lifeline::RankSet;

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub world_size: u32,
    /// Each item once, with the ranks that gave it.
    pub items: Vec<(Item, RankSet)>,
    /// The ranks that gave none.
    pub absences: Vec<Absence>,
    /// The ranks that were seen to advance while the job was watched.
    pub advancing: RankSet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Absence {
    pub ranks: RankSet,
    pub why: Silence,
}

/// Why a rank gave no answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Silence {
    /// It is in the job. On its own host there may be a reason, such as "process 7 is stopped".
    Silent(Option<String>),
    /// Others have a lifeline, and it has never joined.
    NotJoined,
    /// The ranks on this host have no lifeline to ask it by.
    OutOfReach,
    Lost,
    /// It has left its last guard.
    Finished,
}

impl Evidence {
    /// Merges items, as bytes, into those that are there.
    pub fn add(&mut self, more: impl IntoIterator<Item = (Vec<u8>, RankSet)>) {
        let known = self.items.drain(..).map(|(it, by)| (it.to_bytes(), by));
        let mut merged = BTreeMap::<_, RankSet>::new();
        let all = RankSet::all(self.world_size);
        for (bytes, ranks) in known.chain(more) {
            merged.entry(bytes).or_default().absorb(&ranks.among(&all));
        }
        let merged = merged.into_iter().filter(|(_, ranks)| !ranks.is_empty());
        let read = merged.filter_map(|(bytes, ranks)| Some((Item::from_bytes(&bytes)?, ranks)));
        self.items = read.collect();
    }

    /// Drops what these ranks said, to make room for a better answer.
    pub fn forget(&mut self, ranks: &RankSet) {
        for (_, by) in &mut self.items {
            *by = by.without(ranks);
        }
    }

    /// The items that `pick` takes, each with its ranks.
    pub fn each<'a, T>(
        &'a self,
        pick: impl Fn(&'a Item) -> Option<T>,
    ) -> impl Iterator<Item = (T, &'a RankSet)> {
        let items = self.items.iter();
        items.filter_map(move |(item, ranks)| Some((pick(item)?, ranks)))
    }

    pub fn progress(&self) -> impl Iterator<Item = (&Progress, &RankSet)> {
        self.each(|item| match item {
            Item::Progress(progress) => Some(progress),
            _ => None,
        })
    }

    /// The stages that some thread waits for, other than their own idle ones.
    pub fn awaited(&self) -> BTreeSet<&Stage> {
        let stages = self.each(|item| match item {
            Item::Threads(_, it) if it.waits_for != it.works_for => it.waits_for.as_ref(),
            _ => None,
        });
        stages.map(|(stage, _)| stage).collect()
    }

    pub fn answered(&self) -> RankSet {
        union(self.progress().map(|(_, ranks)| ranks))
    }

    /// How long ago any rank last advanced, or else entered its guard.
    pub fn idle(&self) -> Option<Duration> {
        let spans = self.each(|item| match item {
            Item::Idle(milliseconds) => Some(Duration::from_millis(*milliseconds)),
            _ => None,
        });
        spans.map(|(span, _)| span).min()
    }

    /// Whether any rank has counted a step or a collective.
    pub fn has_begun(&self) -> bool {
        self.progress()
            .any(|(at, _)| at.step > 0 || at.collectives > Some(0))
    }
}

pub fn union<'a>(sets: impl IntoIterator<Item = &'a RankSet>) -> RankSet {
    sets.into_iter().fold(RankSet::default(), |mut all, ranks| {
        all.absorb(ranks);
        all
    })
}
