//! What sampling every rank's trainer for a while gives. Plain data.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a trainer was doing in one sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// Anything that is neither of the others, a sleep or a read too.
    Work,
    /// Waiting for a loader, a queue or a prefetcher.
    Data,
    /// In a call to the collective engine, whether it sleeps or spins there.
    Engine,
}

/// One rank's samples.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// Its rank in the job.
    pub rank: u32,
    /// The steps that it made meanwhile.
    pub steps: u64,
    /// The collectives that it entered meanwhile.
    pub collectives: u64,
    /// An index into [`Samples::stacks`], an activity, and how many samples had both.
    pub counts: Vec<(u32, Activity, u32)>,
}

/// All ranks' samples, with frames of any type. Take them at random intervals, or they may keep time
/// with the steps. About 1,000 from each rank tell 20% from chance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Samples<F> {
    /// How many ranks the job has.
    pub world_size: u32,
    /// For how long they were taken.
    pub duration: Duration,
    /// Each stack's frames, outermost first.
    pub stacks: Vec<Vec<F>>,
    /// One for each rank that answered.
    pub profiles: Vec<Profile>,
}
