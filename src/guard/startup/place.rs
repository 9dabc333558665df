//! Where this rank meets the others at start-up, read once from the launcher's variables.

use std::time::Duration;

use crate::rank::{self, Rank};
use crate::{env, launcher};

/// The process that serves the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    /// From its call of the engine on. So each attempt has a new store.
    Rank0,
    /// torchrun, which has all the ranks, and counts the attempts.
    OnlyAgent,
    /// The first of several torchruns. Each counts the attempts in its own way.
    FirstAgent,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub master: (String, u16),
    pub rank: u32,
    pub world_size: u32,
    pub host: Host,
    /// Tells this job from others that might use the store.
    pub job: String,
    pub attempt: u32,
    /// Whether nobody would start this rank again.
    pub is_final: bool,
}

impl Place {
    /// `None` for a process that has nobody to meet, or does not know where.
    pub fn new(master: Option<(String, u16)>, rank: Option<Rank>) -> Option<Self> {
        let number = |name| env::variable(name)?.parse::<u32>().ok();
        let port = number("MASTER_PORT").and_then(|port| u16::try_from(port).ok());
        let usual = env::variable("MASTER_ADDR").zip(port);
        let master = master.or(usual.clone()).filter(|(_, port)| *port != 0)?;
        let rank = rank.or_else(|| rank::detect().ok())?;
        let world_size = rank.world_size.filter(|&size| size > 1)?;
        let is_agents = env::variable("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
        let host = match number("LOCAL_WORLD_SIZE") {
            _ if !is_agents || usual.as_ref() != Some(&master) => Host::Rank0,
            Some(here) if here == world_size => Host::OnlyAgent,
            _ => Host::FirstAgent,
        };
        let mut job = launcher::job_id(world_size);
        job.extend(env::variable("UNHANG_JOB_ID"));
        // One of several torchruns restarts its own ranks alone, while the others' go on waiting.
        let may_restart_node = number("LOCAL_WORLD_SIZE") != Some(world_size)
            && number("TORCHELASTIC_RESTART_COUNT") < number("TORCHELASTIC_MAX_RESTARTS");
        Some(Self {
            master,
            rank: rank.rank,
            world_size,
            host,
            job: format!("{}/{world_size}", job.join("/")),
            attempt: match host {
                Host::Rank0 => 0,
                _ => number("TORCHELASTIC_RESTART_COUNT").unwrap_or(0),
            },
            is_final: launcher::never_restarts_a_rank(world_size) && !may_restart_node,
        })
    }

    /// The time between two looks at the store. One thread serves all ranks there.
    pub fn period(&self) -> Duration {
        Duration::from_micros(250 * u64::from(self.world_size.clamp(1000, 12_000)))
    }

    /// As a user would type it.
    pub fn address(&self) -> String {
        match &self.master {
            (host, port) if host.contains(':') => format!("[{host}]:{port}"),
            (host, port) => format!("{host}:{port}"),
        }
    }
}
