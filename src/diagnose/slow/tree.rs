//! The call tree that all ranks' stacks share, and where in it one rank spends more than others.

use std::collections::{BTreeMap, HashMap};

use super::samples::{Activity, Profile};

pub const ROOT: usize = 0;
/// The share of the extra time that a frame must hold to be named in place of its caller.
const MOST: f64 = 0.6;
const PEERS_POOLED: usize = 64;

pub struct Tree<'a, F> {
    children: BTreeMap<(usize, &'a F), usize>,
    /// For each stack, its nodes from the root down.
    paths: Vec<Vec<usize>>,
}

/// One rank's samples, summed up the tree.
pub struct Counted<'a> {
    pub profile: &'a Profile,
    pub total: f64,
    /// The samples at or below each node.
    pub under: HashMap<(Activity, usize), f64>,
    busy: f64,
}

impl Counted<'_> {
    pub fn samples(&self, activity: Activity, node: usize) -> f64 {
        self.under.get(&(activity, node)).copied().unwrap_or(0.0)
    }

    /// The share of its time outside the engine.
    pub fn busy(&self) -> f64 {
        self.busy
    }

    /// That share's variance by chance. It is never 0, as that would make a few samples certain.
    pub fn variance(&self) -> f64 {
        (self.busy * (1.0 - self.busy) + 1.0 / self.total) / self.total
    }
}

impl<'a, F: Ord + Clone> Tree<'a, F> {
    pub fn new(stacks: &'a [Vec<F>]) -> Self {
        let mut children = BTreeMap::new();
        let mut path_of = |stack: &'a Vec<F>| {
            let mut path = vec![ROOT];
            for frame in stack {
                let new = children.len() + 1;
                path.push(*children.entry((path[path.len() - 1], frame)).or_insert(new));
            }
            path
        };
        let paths = stacks.iter().map(&mut path_of).collect();
        Self { children, paths }
    }

    /// A sample whose stack is missing counts at the root.
    pub fn count<'p>(&self, profile: &'p Profile) -> Counted<'p> {
        let (mut under, mut total) = (HashMap::new(), 0.0);
        for &(stack, activity, count) in &profile.counts {
            total += f64::from(count);
            for &node in self.paths.get(stack as usize).map_or(&[ROOT][..], |it| it) {
                *under.entry((activity, node)).or_default() += f64::from(count);
            }
        }
        let waiting = under.get(&(Activity::Engine, ROOT)).copied().unwrap_or(0.0);
        Counted {
            profile,
            total,
            under,
            busy: 1.0 - waiting / total,
        }
    }

    /// What `rank` does more of than its peers, and the deepest frames that hold most of that.
    pub fn extra(&self, rank: &Counted, peers: &[&Counted]) -> (Activity, Vec<F>) {
        let peers = &peers[peers.len().saturating_sub(PEERS_POOLED)..];
        let extra = |activity, node| {
            let share = |it: &Counted| it.samples(activity, node) / it.total;
            share(rank) - peers.iter().map(|it| share(it)).sum::<f64>() / peers.len() as f64
        };
        let activity = match extra(Activity::Data, ROOT) > extra(Activity::Work, ROOT) {
            true => Activity::Data,
            false => Activity::Work,
        };
        let (mut node, mut stack) = (ROOT, Vec::new());
        loop {
            let children = self
                .children
                .iter()
                .filter(|((parent, _), _)| *parent == node);
            let children =
                children.map(|(&(_, frame), &child)| (extra(activity, child), frame, child));
            match children.max_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((held, frame, child)) if held >= MOST * extra(activity, ROOT) => {
                    stack.push(frame.clone());
                    node = child;
                }
                _ => return (activity, stack),
            }
        }
    }
}
