//! A group's members in the group's own order, kept as strides, so that a row or a column of any
//! device mesh is a few bytes.

use serde::{Deserialize, Serialize};

/// The job's rank of each rank in a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Members(Vec<Run>);

/// The arithmetic wraps, so a stride may go down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Run {
    first: u32,
    stride: u32,
    count: u32,
}

impl Run {
    fn at(self, index: u32) -> u32 {
        self.first.wrapping_add(self.stride.wrapping_mul(index))
    }
}

impl FromIterator<u32> for Members {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut runs = Vec::<Run>::new();
        for rank in ranks {
            match runs.last_mut() {
                Some(run) if run.count == 1 => {
                    (run.stride, run.count) = (rank.wrapping_sub(run.first), 2);
                }
                Some(run) if run.at(run.count) == rank => run.count += 1,
                _ => runs.push(Run {
                    first: rank,
                    stride: 0,
                    count: 1,
                }),
            }
        }
        Self(runs)
    }
}

impl Members {
    /// How many they are.
    pub fn count(&self) -> u32 {
        (self.0.iter()).fold(0, |sum, run| sum.saturating_add(run.count))
    }

    /// The job's rank of the group's rank `index`.
    pub fn get(&self, mut index: u32) -> Option<u32> {
        for run in &self.0 {
            if index < run.count {
                return Some(run.at(index));
            }
            index -= run.count;
        }
        None
    }

    /// The job's ranks, in the group's order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        (self.0.iter()).flat_map(|&run| (0..run.count).map(move |index| run.at(index)))
    }
}
