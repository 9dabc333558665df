//! All that was learnt by asking a job, before anything is concluded from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::item::{Item, Phase, Progress};
use super::{slow, waits};
use crate::calls::Records;
use crate::inspect::{Frame, Stage};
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
    /// What the ranks' records of their calls show, if they keep any and were asked for them.
    pub calls: Option<Calls>,
    /// What sampling showed, if it was asked for.
    pub pace: Option<Pace>,
}

#[derive(Clone, Debug)]
pub struct Pace {
    /// `None` if the samples are too few to tell.
    pub found: Option<slow::Finding<Frame>>,
    /// The ranks that gave none.
    pub unsampled: RankSet,
    /// Unless some rank was seen in the engine, level ranks prove nothing.
    pub has_waits: bool,
}

impl Pace {
    pub fn slow(&self) -> Option<&slow::Slow<Frame>> {
        match self.found.as_ref()? {
            slow::Finding::Slow(slow) => Some(slow),
            slow::Finding::Healthy => None,
        }
    }

    /// What can be said if no rank is slow.
    pub fn remark(&self) -> String {
        match &self.unsampled {
            _ if self.found.is_none() => "but the samples are too few to compare them".into(),
            _ if !self.has_waits => "and none was seen to wait in the engine".into(),
            none if none.is_empty() => "and none is slower than its like".into(),
            some => format!("but {some} could not be sampled"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Calls {
    /// `None` if no rank stayed in a call from one round to the next.
    pub waits: Option<waits::Finding>,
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

    pub fn records(&self) -> Records {
        let parts = self.each(|item| match item {
            Item::Call(part) => Some(part.clone()),
            _ => None,
        });
        parts.map(|(part, ranks)| (part, ranks.clone())).collect()
    }

    /// Compares its records with those of a round that had ended before this one began.
    pub fn calls_since(&self, before: &Records) -> Calls {
        let leaving = self.progress().filter(|it| it.0.phase == Phase::Finished);
        let left = (self.absences.iter()).filter(|it| it.why == Silence::Finished);
        let job = waits::Job {
            world_size: self.world_size,
            finished: union(leaving.map(|it| it.1).chain(left.map(|it| &it.ranks))),
        };
        Calls {
            waits: waits::find(&job, &self.records(), Some(before)),
        }
    }

    pub fn waits(&self) -> Option<&waits::Finding> {
        self.calls.as_ref()?.waits.as_ref()
    }

    pub fn has_silent_ranks(&self) -> bool {
        (self.absences.iter()).any(|it| matches!(it.why, Silence::Silent(_)))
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
