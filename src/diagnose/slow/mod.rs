//! Finds the rank that sets a job's pace, from samples of every rank's stack. It is pure.
//!
//! Ranks that wait for each other all take the same time over a step, so the slow one is the one that
//! spends the least of it waiting in the engine. A rank is compared only with its like, and is named
//! only if the difference is both large and beyond chance. It may import `calls`, the plain data of
//! `inspect`, and the lifeline's `RankSet`.

mod activity;
mod likeness;
mod samples;
#[cfg(test)]
mod tests;
mod tree;

use std::time::Duration;

pub use samples::{Activity, Profile, Samples};

use crate::calls::Records;
use crate::lifeline::RankSet;
use crate::text;
use tree::{Counted, Tree};

/// Halfway between level and the 20% that must be found.
const SLOWER: f64 = 1.1;
/// A smaller share of a step is not worth anyone's look.
const LEAST_COST: f64 = 0.03;
/// Ranks that are busy for this share of the time wait for nobody.
const SATURATED: f64 = 0.95;
const FEWEST_SAMPLES: f64 = 20.0;

/// What the samples come to.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding<F> {
    /// The job advances, and no rank stands out.
    Healthy,
    /// The job advances at the pace of some ranks.
    Slow(Slow<F>),
}

/// The ranks that the others wait for. All but `ranks` describes the slowest of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Slow<F> {
    /// Every rank that is slower than its like.
    pub ranks: RankSet,
    /// The one that costs the most.
    pub slowest: u32,
    /// Whether its extra time is work, or a wait for data.
    pub activity: Activity,
    /// The frames, outermost first, under which most of its extra time goes. There may be none.
    pub stack: Vec<F>,
    /// Its extra time, as a share of a step.
    pub cost: f64,
    /// How long a step takes, if enough were made to tell.
    pub step: Option<Duration>,
}

/// `None` if nothing advanced, or the samples are too few to tell. `records` shows which ranks are
/// stages of a pipeline, and may be empty.
pub fn find<F: Ord + Clone>(samples: &Samples<F>, records: &Records) -> Option<Finding<F>> {
    let tree = Tree::new(&samples.stacks);
    let counted = samples.profiles.iter().map(|profile| tree.count(profile));
    let mut ranks: Vec<_> = counted.filter(|it| it.total >= FEWEST_SAMPLES).collect();
    ranks
        .iter()
        .find(|it| it.profile.steps > 0 || it.profile.collectives > 0)?;
    ranks.sort_by(|a, b| a.busy().total_cmp(&b.busy()));
    let classes = likeness::classes(&ranks, records, samples.world_size);
    // The largest of many chance differences grows with their number.
    let deviations = (2.0 * (ranks.len() as f64).ln()).sqrt() + 2.0;
    let busiest = classes
        .iter()
        .map(|class| usual(class).busy())
        .fold(0.0, f64::max);

    let mut slow = Vec::new();
    for class in &classes {
        let (usual, peers) = (usual(class), &class[..class.len().div_ceil(2)]);
        for &rank in class {
            let cost = rank.busy() - usual.busy();
            // A median of n values varies π/2 times as much as their mean.
            let of_median = (std::f64::consts::FRAC_PI_2 / (class.len() - 1) as f64).min(1.0);
            let chance = (rank.variance() + usual.variance() * of_median).sqrt();
            let is_hidden = busiest >= SATURATED && busiest > rank.busy();
            if rank.busy() >= usual.busy() * SLOWER
                && cost >= LEAST_COST.max(deviations * chance)
                && !is_hidden
            {
                slow.push((cost, rank, peers));
            }
        }
    }
    let Some(&(cost, slowest, peers)) = slow.iter().max_by(|a, b| a.0.total_cmp(&b.0)) else {
        return Some(Finding::Healthy);
    };
    let (activity, stack) = tree.extra(slowest, peers);
    let steps = u32::try_from(slowest.profile.steps)
        .ok()
        .filter(|&steps| steps >= 3);
    Some(Finding::Slow(Slow {
        ranks: slow.iter().map(|it| it.1.profile.rank).collect(),
        slowest: slowest.profile.rank,
        activity,
        stack,
        cost,
        step: steps.map(|steps| samples.duration / steps),
    }))
}

/// The lower median, so that half of a class may be slow.
fn usual<'a>(class: &[&'a Counted<'a>]) -> &'a Counted<'a> {
    class[(class.len() - 1) / 2]
}

impl<F> Slow<F> {
    /// One line, with control characters spelt out. `line` picks the frame of [`Self::stack`] that a
    /// user would look at, and gives such as "train.py:27 in load".
    pub fn summary(&self, line: impl FnOnce(&[F]) -> Option<String>) -> String {
        let who = match self.ranks.len() {
            1 => "it".to_owned(),
            _ => format!("rank {}", self.slowest),
        };
        let does = if self.activity == Activity::Data {
            "waits for data"
        } else {
            "works"
        };
        let at = line(&self.stack)
            .map(|line| format!(" at {line}"))
            .unwrap_or_default();
        let milliseconds = self.step.map(|step| step.as_secs_f64() * 1e3);
        let time = milliseconds.map(|step| format!(" ({:.1} of {step:.1} ms)", step * self.cost));
        text::one_line(&format!(
            "the others wait for {}: {who} {does} longer than its peers{at}, which costs {:.0}% of each step{}",
            self.ranks,
            self.cost * 100.0,
            time.unwrap_or_default(),
        ))
    }
}
