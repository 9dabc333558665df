//! What sampling a job comes to: who kept advancing, and who sets the pace.

use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence::{Evidence, Pace};
use super::item::Item;
use super::slow::{self, Activity, Profile, Samples};
use crate::calls::Records;
use crate::lifeline::RankSet;

/// A rank's steps, the collectives that its probe counts, and the calls that its recorders count.
pub type Counts = [u64; 3];

/// How the ranks' counts change from each round of questions to the next.
#[derive(Default)]
pub struct Course(BTreeMap<u32, Run>);

struct Run {
    first: Counts,
    last: Counts,
    /// In rounds: the pause that it is in, and the longest that it has come back from.
    pause: u32,
    longest: Option<u32>,
}

pub fn counts(evidence: &Evidence) -> BTreeMap<u32, Counts> {
    let mut counts = BTreeMap::<_, Counts>::new();
    for (item, ranks) in &evidence.items {
        let given = match item {
            Item::Progress(at) => [at.step, at.collectives.unwrap_or(0), 0],
            Item::CallCount(count) => [0, 0, *count],
            _ => continue,
        };
        for rank in ranks.iter() {
            let known = counts.entry(rank).or_default();
            *known = std::array::from_fn(|at| known[at].max(given[at]));
        }
    }
    counts
}

impl Course {
    pub fn add(&mut self, round: &Evidence) {
        for (rank, now) in counts(round) {
            let run = self.0.entry(rank).or_insert(Run {
                first: now,
                last: now,
                pause: 0,
                longest: None,
            });
            run.pause += 1;
            if std::mem::replace(&mut run.last, now) != now {
                run.longest = run.longest.max(Some(std::mem::take(&mut run.pause)));
            }
        }
    }

    /// The ranks that have advanced, and have not paused for longer than usual since.
    pub fn advancing(&self) -> RankSet {
        let goes_on = |run: &Run| run.longest.is_some_and(|it| run.pause <= it);
        let ranks = self.0.iter().filter(|(_, run)| goes_on(run));
        ranks.map(|(&rank, _)| rank).collect()
    }

    /// `profiles` are the answers that cover the same `duration`. `records` may be empty.
    pub fn pace(&self, profiles: &Evidence, duration: Duration, records: &Records) -> Pace {
        let stacks = profiles.each(|item| match item {
            Item::Stack(hash, stack) => Some((*hash, stack.frames.clone())),
            _ => None,
        });
        let (hashes, stacks): (Vec<_>, _) = stacks.map(|it| it.0).unzip();
        let indices: BTreeMap<_, _> = hashes.into_iter().zip(0..).collect();
        let index = |hash| indices.get(&hash).copied().unwrap_or(u32::MAX);
        let given = profiles.each(|item| match item {
            Item::Profile(counts) => Some(counts),
            _ => None,
        });
        let profile = |rank, counts: &[(u64, Activity, u32)]| {
            let run = self.0.get(&rank)?;
            let more = |at: usize| run.last[at].saturating_sub(run.first[at]);
            Some(Profile {
                rank,
                steps: more(0),
                collectives: more(1).max(more(2)),
                counts: counts.iter().map(|it| (index(it.0), it.1, it.2)).collect(),
            })
        };
        let each = given.flat_map(|(counts, ranks)| ranks.iter().map(move |rank| (rank, counts)));
        let samples = Samples {
            world_size: profiles.world_size,
            duration,
            stacks,
            profiles: each.filter_map(|it| profile(it.0, it.1)).collect(),
        };
        let sampled = samples.profiles.iter().map(|it| it.rank).collect();
        let mut counts = samples.profiles.iter().flat_map(|it| &it.counts);
        Pace {
            found: slow::find(&samples, records),
            unsampled: RankSet::all(samples.world_size).without(&sampled),
            has_waits: counts.any(|it| it.1 == Activity::Engine),
        }
    }
}
