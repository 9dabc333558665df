//! What crosses a process's socket: one request in one write, then one reply up to the close.
//!
//! Add fields only at the end of a message. Any other change needs a new version in the address.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lifeline::RankSet;

/// How long a rank waits for the others' answers.
pub const QUERY_PATIENCE: Duration = Duration::from_secs(2);
/// How long a rank goes on sampling after it was last asked to.
pub const SAMPLING_LEASE: Duration = Duration::from_secs(4);
pub const LONGEST_SAMPLING: Duration = Duration::from_secs(600);
pub const REQUEST_LIMIT: usize = 256;
pub const REPLY_LIMIT: usize = 16 << 20;
const MAGIC: &[u8] = b"unhang";

/// What each rank is asked. This is all that travels over the lifeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Question {
    /// Only how far it has come, which costs it next to nothing.
    Progress,
    Stacks,
    /// Its record of calls to the engine, which may hold its trainer up for a tenth of a second.
    Calls,
    /// How far it has come. It also starts to sample its trainer, or goes on.
    Sample,
    /// Its samples of the last so many milliseconds.
    Profile(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// For every rank that the lifeline reaches.
    Job(Question),
    Process(Question),
    /// Its stacks, with the native frames of running threads, which are sent a signal.
    Native,
    /// As [`Question::Sample`], and it signals its trainer while that runs.
    NativeSample,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    /// Each is an [`Item`](crate::diagnose::Item).
    pub items: Vec<(Vec<u8>, RankSet)>,
    /// `None` if the process has no lifeline.
    pub roster: Option<Roster>,
}

/// What the lifeline knows of the ranks, whether or not they answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub joined: RankSet,
    pub finished: RankSet,
    pub lost: RankSet,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, MAGIC.to_vec()).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()
}
