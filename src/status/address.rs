//! The name of a process's socket. It says which rank of which job that is, so a process that is
//! stopped can still be placed. Any user can list the names, and they hold nothing secret.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use socket2::SockAddr;

use crate::env;
use crate::os::process;

/// With the version of the protocol.
const PREFIX: &str = "unhang/1/";
const WORKER_PREFIX: &str = "unhang-worker/1/";
const LAST_WORDS_PREFIX: &str = "unhang-last-words/1/";
/// The ranks of one job agree on all of these.
const LAUNCH_VARIABLES: [&str; 8] = [
    "UNHANG_JOB_ID",
    "UNHANG_RENDEZVOUS",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    "PALS_APID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub rank: u32,
    /// 0 if it is unknown.
    pub world_size: u32,
    /// Tells jobs apart by how they were started, which is all there is before the lifeline.
    pub launch: u32,
    /// Tells jobs apart for certain. 0 until it has joined rank 0 on a lifeline.
    pub run: u32,
}

impl Identity {
    /// This process's [`Identity::launch`]. It reads variables, so call it on the program's thread.
    pub fn launch() -> u32 {
        let values = LAUNCH_VARIABLES.map(env::variable);
        let parent = (values.iter().all(Option::is_none)).then(std::os::unix::process::parent_id);
        BuildHasherDefault::<DefaultHasher>::default().hash_one((values, parent)) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub identity: Identity,
    /// Only claims, as any process can take any name.
    pub user: u32,
    pub pid: u32,
    /// Keeps another from taking the name first.
    nonce: u32,
}

impl Address {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            user: process::user_id(),
            pid: std::process::id(),
            nonce: getrandom::u32().unwrap_or(0),
        }
    }

    pub fn to_socket_address(self) -> io::Result<SockAddr> {
        let Identity {
            rank,
            world_size,
            launch,
            run,
        } = self.identity;
        let numbers = [
            self.user, self.pid, rank, world_size, launch, run, self.nonce,
        ];
        let numbers = numbers.map(|number| number.to_string()).join("/");
        SockAddr::unix(format!("\0{PREFIX}{numbers}"))
    }

    fn parse(name: &str) -> Option<Self> {
        let numbers = name.split('/');
        let numbers: Vec<u32> = numbers.map(|it| it.parse().ok()).collect::<Option<_>>()?;
        let [user, pid, rank, world_size, launch, run, nonce] = numbers.try_into().ok()?;
        let identity = Identity {
            rank,
            world_size,
            launch,
            run,
        };
        Some(Self {
            identity,
            user,
            pid,
            nonce,
        })
    }

    /// All in this network namespace, the lowest rank first.
    pub fn all() -> io::Result<BTreeSet<Self>> {
        Ok(names(PREFIX)?
            .iter()
            .filter_map(|(name, _)| Self::parse(name))
            .collect())
    }

    /// Those of the sockets that are listed under it. A name with a newline can add a false one.
    pub fn inodes(self) -> Vec<u64> {
        let all = names(PREFIX).into_iter().flatten();
        all.filter_map(|(name, inode)| (Self::parse(&name) == Some(self)).then_some(inode))
            .collect()
    }
}

/// What follows `prefix` in the names of this network namespace's listeners, each with its inode.
fn names(prefix: &str) -> io::Result<BTreeSet<(String, u64)>> {
    const LISTENING: &str = "00010000";
    let table = crate::file::read_text("/proc/thread-self/net/unix")?;
    let parse = |line: &str| match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, LISTENING, _, _, inode, name] => {
            let rest = name.strip_prefix('@')?.strip_prefix(prefix)?;
            Some((rest.to_owned(), inode.parse().ok()?))
        }
        _ => None,
    };
    Ok(table.lines().filter_map(parse).collect())
}

fn for_process(prefix: &str) -> io::Result<SockAddr> {
    let (pid, nonce) = (std::process::id(), getrandom::u32().unwrap_or(0));
    SockAddr::unix(format!("\0{prefix}{pid}/{nonce}"))
}

/// Each with the process id that it claims.
fn of_processes(prefix: &str) -> Vec<(u32, SockAddr)> {
    let parse = |(name, _): (String, u64)| {
        let address = SockAddr::unix(format!("\0{prefix}{name}")).ok()?;
        Some((name.split_once('/')?.0.parse().ok()?, address))
    };
    let names = names(prefix).unwrap_or_default();
    names.into_iter().filter_map(parse).collect()
}

/// A new name for this process, as some rank's worker.
pub fn for_worker() -> io::Result<SockAddr> {
    for_process(WORKER_PREFIX)
}

pub fn of_workers() -> Vec<(u32, SockAddr)> {
    of_processes(WORKER_PREFIX)
}

/// A new name for this process, as a rank that takes its workers' last words.
pub fn for_last_words() -> io::Result<SockAddr> {
    for_process(LAST_WORDS_PREFIX)
}

pub fn of_last_words() -> Vec<(u32, SockAddr)> {
    of_processes(LAST_WORDS_PREFIX)
}
