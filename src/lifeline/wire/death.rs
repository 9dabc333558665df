//! How a process ended, or may be about to. These types are the wire format.

use serde::{Deserialize, Serialize};

/// What a process says of a signal that may end it. It may get to say no more than the number.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LastWords {
    pub signal: i32,
    pub sender: Option<Sender>,
    /// The address that could not be used.
    pub address: Option<u64>,
    pub is_stack_overflow: bool,
    /// Whether an engine's watchdog has aborted the process.
    pub is_watchdog: bool,
    /// The thread's name, unless it is the main thread.
    pub thread: Option<String>,
    /// The innermost line of Python, the user's own if there is one.
    pub python: Option<Place>,
    /// The innermost native function, the user's own if there is one.
    pub native: Option<Place>,
    /// What the C library printed before it aborted, as for a failed `assert`.
    pub complaint: Option<String>,
    pub mapped_file: Option<MappedFile>,
    /// A line for each frame, outermost first.
    pub stack: String,
    pub step: Option<u64>,
    pub collectives: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sender {
    Kernel,
    Itself,
    /// A process in another pid namespace.
    Outside {
        user: u32,
    },
    Process {
        pid: u32,
        user: u32,
        /// Empty if it had ended.
        name: String,
        /// Whether it started the rank, at any remove.
        is_launcher: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: Option<String>,
}

/// The file behind the address of a SIGBUS.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MappedFile {
    pub path: String,
    pub offset: u64,
    pub size: Option<u64>,
    /// Where its file system is mounted, if that has no room left.
    pub full_mount: Option<String>,
}

/// A limit on memory, and how near it came. All in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Memory {
    /// The cgroup that has the limit, or none for the host.
    pub cgroup: Option<String>,
    pub limit: Option<u64>,
    pub used: Option<u64>,
    /// What the rank itself held when it was last seen.
    pub resident: Option<u64>,
}

/// What another process needs to tell whether the kernel has killed this one for lack of memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KillCounts {
    /// The same for all processes under one kernel.
    pub boot: String,
    pub on_host: Option<u64>,
    /// The folder of its memory cgroup, that folder's inode, and its count.
    pub in_cgroup: Option<(String, u64, u64)>,
    /// Only while it is near the limit.
    pub pressure: Option<Memory>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Death {
    Signal(Box<LastWords>),
    /// With no words, and nobody has read the kernel's counts.
    Silent(Option<KillCounts>),
    /// With no words, and the kernel has killed nothing there for lack of memory.
    NotForMemory,
    OutOfMemory(Memory),
}
