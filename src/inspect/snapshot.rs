//! What one process was doing at one moment, as plain data.
//!
//! It holds no variable's value, no argument and no environment. Names are the program's own text,
//! bounded in length and not escaped. Every field is always written, so any serde format will do.

use serde::{Deserialize, Serialize};

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its process id.
    pub pid: u32,
    /// Its Python's version, such as "3.12", if it has one.
    pub python: Option<String>,
    /// The main thread, and then the others by id.
    pub threads: Vec<Thread>,
    /// Threads beyond [`Options::max_threads`](super::Options::max_threads).
    pub threads_cut: u32,
    /// What could not be had.
    pub gaps: Vec<Gap>,
}

/// Something that a snapshot lacks, with the reason in words.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    /// The threads could not be listed, or not all were read.
    Threads(String),
    /// There is a Python, and no Python frames.
    PythonFrames(String),
    /// There are no native frames.
    NativeFrames(String),
    /// Some native frames lack their function or their line.
    Symbols(String),
}

/// One thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    /// The kernel's id, which Python calls `native_id`.
    pub id: u32,
    /// Its name in Python's `threading`, or else the kernel's.
    pub name: String,
    /// Whether it is the process's first thread.
    pub is_main: bool,
    /// Whether unhang runs it for itself, as it does the guard's. A pool's worker is not.
    pub is_housekeeping: bool,
    /// Whether it is the thread that took the snapshot.
    pub is_caller: bool,
    /// What the scheduler says of it.
    pub state: State,
    /// The CPU time that it has used.
    pub cpu_ns: u64,
    /// Whether it holds Python's GIL.
    pub holds_gil: bool,
    /// The system call that it sleeps in.
    pub sleeps_in: Option<SystemCall>,
    /// The stage that it waits for. If it works for that stage too, it is idle.
    pub waits_for: Option<Stage>,
    /// The stage whose thread it is, or whose work it is doing.
    pub works_for: Option<Stage>,
    /// Where it is.
    pub stack: Stack,
}

/// What the scheduler says of a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// On a core, or waiting for one.
    Running,
    /// In a wait that a signal can end.
    Sleeping,
    /// In a wait that no signal ends, usually for a disk or a file server.
    Uninterruptible,
    /// Stopped by a debugger.
    Stopped,
    /// Ended, as the main thread may have while others go on.
    Exited,
    /// The system did not say.
    #[default]
    Unknown,
}

/// A system call that a thread sleeps in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SystemCall {
    /// Such as "read" or "futex". "page fault" where it sleeps outside any call.
    pub name: String,
    /// The file that it reads, writes, opens or locks: a path, or such as `pipe:[4711]`.
    pub file: Option<String>,
}

/// One of unhang's queues, pools, maps, prefetchers or feeds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stage {
    /// Its id in this process's census.
    pub id: u64,
    /// Its kind's name in the census, such as "queue".
    pub kind: String,
    /// Its name.
    pub name: String,
}

/// A thread's frames.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// Outermost first. A Python thread has its Python frames, and then the native frames that the
    /// innermost of them has called.
    pub frames: Vec<Frame>,
    /// Frames that are left out, as the stack is too deep.
    pub cut: Option<Cut>,
    /// Whether outer frames are missing: the walk met its bound, or could not go on.
    pub lacks_outer_frames: bool,
    /// Whether inner frames are missing, as its Python frames changed under every try.
    pub is_torn: bool,
}

/// A run of frames that is left out of a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cut {
    /// The index of the frame that comes after them.
    pub at: u32,
    /// How many they are.
    pub frames: u32,
}

/// One call. It is equal in all processes that are at the same place in the same program.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The source file. A native frame has one only where there is debug information.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
    /// As `traceback` names it, or demangled. With no symbol, its offset in the module: "0x1a2b".
    pub function: String,
    /// The path of a native frame's executable or shared library.
    pub module: Option<String>,
    /// Python or native.
    pub language: Language,
    /// Whether it belongs to the system, a language's runtime or an installed package.
    pub is_library: bool,
}

/// What runs a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    /// CPython.
    Python,
    /// The processor: C, C++, Rust and the like.
    Native,
}
