//! The pieces of one rank's answer. None names its rank, so equal ones merge on the way back.
//!
//! They cross the wire: add kinds at the end, and change none. A reader skips a kind that it lacks.

use std::collections::btree_map::{BTreeMap, Entry};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fold::file_name;
use super::slow::Activity;
use crate::calls::Part;
use crate::inspect::{self, Frame, Gap, Language, Snapshot, Stack, Stage, State, SystemCall};
use crate::lifeline::RankSet;
use crate::registry::dead_threads::DeadThread;

/// The one that looks, and one that is so new that it still has its parent's name.
const OWN_THREADS: [&str; 2] = ["unhang-status", "unhang-guard"];
/// The kind of stage that a worker process is. Its main thread works for it.
pub const WORKER_KIND: &str = "worker";
/// About the most bytes of stacks that one process sends.
const STACKS_LIMIT: usize = 256 << 10;
/// The most lines in a profile. Rarer ones count with no stack.
const PROFILE_LIMIT: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Host(String),
    /// The script's or the executable's file name.
    Program(String),
    Progress(Progress),
    /// Milliseconds since it last advanced.
    Idle(u64),
    /// A stack, under its hash. It travels once, however the threads that have it differ.
    Stack(u64, Stack),
    /// Threads, with the hash of their stack.
    Threads(u64, Threads),
    /// What the answer lacks, and why.
    Gap(String),
    /// A piece of its record of calls to the engine.
    Call(Part),
    /// Milliseconds for which its stacks have been the same, and it has used next to no CPU.
    Still(u64),
    /// How many calls its recorders have seen.
    CallCount(u64),
    /// Where it made the recorded call that it is blocked in.
    Site(Frame),
    /// Its trainer's samples: the hash of a stack, an activity, and how many had both.
    Profile(Vec<(u64, Activity, u32)>),
    Dead(DeadThread),
    Life(Life),
}

/// Where a rank stands at either end of its script.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Life {
    /// It has reached start-up, and not every rank is known to have.
    Waiting {
        /// Those that had not when it last looked.
        missing: RankSet,
        /// What keeps it from the master, as words that follow its name.
        trouble: Option<String>,
        /// Whether it has printed another rank's failure.
        is_told: bool,
    },
    /// It has failed at start-up, and has this note for the other ranks.
    Failed(String),
    /// Its script has ended.
    Exiting { children: Vec<String> },
}

/// How far a rank has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Progress {
    pub step: u64,
    pub collectives: Option<u64>,
    pub label: String,
    pub is_protected: bool,
    pub phase: Phase,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Running,
    /// It has left its last guard, and is tearing down.
    Finished,
    /// The job has failed through this rank, for this reason.
    Failed(u32, String),
}

/// Threads of one process that are alike in all that is shown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Threads {
    /// The child process that has them, such as "worker 2". `None` for the rank's own.
    pub process: Option<String>,
    pub name: String,
    pub is_main: bool,
    pub count: u32,
    pub state: State,
    pub holds_gil: bool,
    pub sleeps_in: Option<SystemCall>,
    pub waits_for: Option<Stage>,
    pub works_for: Option<Stage>,
}

impl Threads {
    /// Whether it is a rank's own main thread.
    pub fn is_trainer(&self) -> bool {
        self.is_main && self.process.is_none()
    }

    /// Leaves out the numbers that only tell processes apart.
    fn of(thread: inspect::Thread, process: Option<&str>) -> Self {
        let nameless = |stage: Stage| Stage { id: 0, ..stage };
        let without_inode = |file: String| match file.split_once(":[") {
            Some((kind @ ("pipe" | "socket"), _)) => format!("a {kind}"),
            _ => file,
        };
        Self {
            process: process.map(str::to_owned),
            name: thread.name,
            is_main: thread.is_main,
            count: 1,
            state: thread.state,
            holds_gil: thread.holds_gil,
            sleeps_in: thread.sleeps_in.map(|call| SystemCall {
                file: call.file.map(without_inode),
                ..call
            }),
            waits_for: thread.waits_for.map(nameless),
            works_for: thread.works_for.map(nameless),
        }
    }
}

impl Item {
    pub fn idle(span: Duration) -> Self {
        Self::Idle(rough_milliseconds(span))
    }

    pub fn still(span: Duration) -> Self {
        Self::Still(rough_milliseconds(span))
    }

    /// The script that the main thread runs, or else `executable`.
    pub fn program(snapshot: &Snapshot, executable: &str) -> Self {
        let main = snapshot.threads.iter().filter(|thread| thread.is_main);
        let script = main
            .flat_map(|thread| &thread.stack.frames)
            .filter(|frame| frame.language == Language::Python && !frame.is_library)
            .find_map(|frame| frame.file.as_deref());
        Self::Program(file_name(script.unwrap_or(executable)).to_owned())
    }

    /// The stacks of a rank, or of its child process of this name.
    pub fn of_process(snapshot: Snapshot, process: Option<&str>) -> Vec<Self> {
        let (mut stacks, mut alike) = (BTreeMap::new(), Vec::<(u64, Threads, u32)>::new());
        let (mut size, mut left_out) = (0, snapshot.threads_cut);
        for mut thread in snapshot.threads {
            // A thread of unhang's is of interest only in the user's code, as in a hook.
            let is_ours = is_unhangs(&thread);
            let is_hook = thread.stack.frames.iter().any(|frame| !frame.is_library);
            if (is_ours && !is_hook) || (thread.state == State::Exited && !thread.is_main) {
                continue;
            }
            let stack = std::mem::take(&mut thread.stack);
            let hash = hash_of(&stack);
            if let Entry::Vacant(place) = stacks.entry(hash) {
                if size > STACKS_LIMIT && !thread.holds_gil {
                    left_out += 1;
                    continue;
                }
                size += postcard::to_stdvec(&stack).map_or(0, |bytes| bytes.len());
                place.insert(stack);
            }
            let threads = Threads::of(thread, process);
            match alike.iter_mut().find(|it| it.0 == hash && it.1 == threads) {
                Some((.., count)) => *count += 1,
                None => alike.push((hash, threads, 1)),
            }
        }
        let cut = (left_out > 0).then(|| format!("{left_out} more threads are cut"));
        let whose = process.map(|name| format!("{name}: ")).unwrap_or_default();
        let gaps = snapshot.gaps.iter().map(describe).chain(cut);
        let stacks = stacks.into_iter().map(|(hash, it)| Self::Stack(hash, it));
        let alike = alike.into_iter();
        stacks
            .chain(alike.map(|(hash, it, count)| Self::Threads(hash, Threads { count, ..it })))
            .chain(gaps.map(|gap| Self::Gap(format!("{whose}{gap}"))))
            .collect()
    }

    /// A profile of the user's frames, and its stacks. Each sample comes with how often it was seen.
    pub fn of_samples(samples: impl Iterator<Item = (Vec<Frame>, Activity, u32)>) -> Vec<Self> {
        let mut alike = BTreeMap::<_, u32>::new();
        for (mut frames, activity, count) in samples {
            frames.retain(|frame| !frame.is_library);
            *alike.entry((frames, activity)).or_default() += count;
        }
        let mut alike = Vec::from_iter(alike);
        alike.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let (mut stacks, mut counts) = (BTreeMap::new(), BTreeMap::<_, u32>::new());
        for (place, ((frames, activity), count)) in alike.into_iter().enumerate() {
            let stack = Stack {
                frames: if place < PROFILE_LIMIT {
                    frames
                } else {
                    vec![]
                },
                ..Stack::default()
            };
            let hash = hash_of(&stack);
            *counts.entry((hash, activity)).or_default() += count;
            stacks.insert(hash, stack);
        }
        let counts = counts.into_iter().map(|((hash, it), n)| (hash, it, n));
        let stacks = stacks.into_iter().map(|(hash, it)| Self::Stack(hash, it));
        stacks.chain([Self::Profile(counts.collect())]).collect()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

fn hash_of(stack: &Stack) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(stack)
}

/// Whether unhang runs it for itself.
pub fn is_unhangs(thread: &inspect::Thread) -> bool {
    thread.is_housekeeping || OWN_THREADS.contains(&thread.name.as_str())
}

/// To two digits, or no two ranks would agree.
fn rough_milliseconds(span: Duration) -> u64 {
    let milliseconds = span.as_millis() as u64;
    let unit = 10u64.pow(milliseconds.max(1000).ilog10() - 1);
    milliseconds / unit * unit
}

pub(super) fn stage_name(stage: &Stage) -> String {
    match stage.kind.as_str() {
        WORKER_KIND => stage.name.clone(),
        kind => format!("{kind} \"{}\"", stage.name),
    }
}

fn describe(gap: &Gap) -> String {
    match gap {
        Gap::Threads(why) => format!("no threads: {why}"),
        Gap::PythonFrames(why) => format!("no Python frames: {why}"),
        Gap::NativeFrames(why) => format!("no native frames: {why}"),
        Gap::Symbols(why) => format!("some native frames have no name: {why}"),
    }
}
