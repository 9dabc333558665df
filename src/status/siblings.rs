//! The other ranks of this job on this host, for a rank that has no lifeline yet.

use std::time::Duration;

use super::address::{Address, Identity};
use super::client::Process;
use super::processes;
use super::protocol::{Question, Request};
use crate::Deadline;
use crate::diagnose::{Item, Life};
use crate::os::process;

const PATIENCE: Duration = Duration::from_millis(500);

/// A guarded process of this user's that was started with this job's variables.
pub struct Sibling(Address);

impl Sibling {
    /// `launch` is this process's [`Identity::launch`].
    pub fn all(launch: u32, world_size: u32) -> Vec<Self> {
        let is_alike = |it: &Address| {
            let Identity {
                launch: theirs,
                world_size: size,
                ..
            } = it.identity;
            (it.user, theirs, size) == (process::user_id(), launch, world_size)
                && it.pid != std::process::id()
        };
        let all = Address::all().unwrap_or_default().into_iter();
        all.filter(is_alike).map(Self).collect()
    }

    pub fn rank(&self) -> u32 {
        self.0.identity.rank
    }

    /// Whether it has started this process, which then has its variables and is no rank itself.
    pub fn is_ancestor(&self) -> bool {
        processes::is_under(std::process::id(), self.0.pid)
    }

    pub fn life(&self) -> Option<Life> {
        let call = Process::at(self.0)?.call(Request::Process(Question::Progress));
        let reply = call.ok()?.reply(Deadline::after(PATIENCE)).ok()?;
        (reply.items.iter()).find_map(|(bytes, _)| match Item::from_bytes(bytes)? {
            Item::Life(life) => Some(life),
            _ => None,
        })
    }
}
