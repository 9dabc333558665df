//! A rank's worker processes, whose stacks belong in its answer.
//!
//! The rank lists them, and asks each on its socket. One that is stopped or has ended is named, and
//! is not waited for. All the others together get one short wait.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use super::client::Call;
use super::deaths::worker_words;
use super::protocol::{Question, Request};
use super::{address, processes};
use crate::Deadline;
use crate::diagnose::{Item, WORKER_KIND};
use crate::inspect::{Native, Options, Snapshot, Stage, State, Thread};
use crate::lifeline::LastWords;
use crate::os::fork::PerProcess;
use crate::os::process;
use crate::sync::plain::lock;

/// The wait beyond a snapshot's own limit. Together they are less than other ranks wait for this one.
const MARGIN: Duration = Duration::from_millis(500);
/// Each costs a descriptor. Those that are awaited come first.
const MOST_ASKED: usize = 64;

#[derive(Clone)]
struct Worker {
    pid: u32,
    /// Tells it from a later process with its id.
    birth: Option<u64>,
    name: String,
    may_end: bool,
}

impl Worker {
    fn has_ended(&self) -> bool {
        self.birth.is_none() || processes::birth(self.pid) != self.birth
    }
}

#[derive(Default)]
struct List {
    workers: Vec<Worker>,
    /// The process id that each thread waits for.
    awaited: BTreeMap<u32, u32>,
}

fn list() -> MutexGuard<'static, List> {
    static LIST: PerProcess<Mutex<List>> = PerProcess::new();
    lock(LIST.get())
}

/// Those that are worth showing. No lock is held while /proc is read.
fn current() -> Vec<Worker> {
    let all = list().workers.clone();
    let is_over = |it: &Worker| it.may_end && it.has_ended();
    let (over, rest): (Vec<_>, _) = all.into_iter().partition(is_over);
    let is_among = |it: &Worker| over.iter().any(|o| (o.pid, o.birth) == (it.pid, it.birth));
    list().workers.retain(|it| !is_among(it));
    rest
}

pub fn add(pid: u32, name: &str) {
    let (others, birth) = (current(), processes::birth(pid));
    worker_words::listen();
    worker_words::keep_only(|known| known == pid || others.iter().any(|it| it.pid == known));
    let is_free = |name: &String| !(others.iter()).any(|it| it.name == *name && it.pid != pid);
    let numbered = (2..).map(|number| format!("{name} ({number})"));
    let name = std::iter::once(name.to_owned())
        .chain(numbered)
        .find(is_free);
    let workers = &mut list().workers;
    workers.retain(|it| it.pid != pid);
    workers.push(Worker {
        pid,
        birth,
        name: name.unwrap_or_default(),
        may_end: false,
    });
}

pub fn expect_end(pid: u32) {
    if let Some(worker) = list().workers.iter_mut().find(|it| it.pid == pid) {
        worker.may_end = true;
    }
}

/// Says which worker the calling thread waits for.
pub fn set_awaited(pid: Option<u32>) {
    let (thread, awaited) = (process::thread_id() as u32, &mut list().awaited);
    match pid {
        Some(pid) => awaited.insert(thread, pid),
        None => awaited.remove(&thread),
    };
}

/// A worker that has ended untimely.
pub struct Ended {
    pub name: String,
    pub words: Option<LastWords>,
}

/// Those whose end may be behind this error: it names them, or they were not meant to end.
pub fn behind(error: &str) -> Vec<Ended> {
    let names = |pid: u32| {
        error
            .split(|it: char| !it.is_ascii_digit())
            .any(|it| it.parse() == Ok(pid))
    };
    // PyTorch's wording, where it has seen how the worker ended.
    let was_not_killed =
        error.contains("exit code") || (error.contains("by signal") && !error.contains("Killed"));
    let all = list().workers.clone();
    let ended = all.into_iter().filter_map(|worker| {
        let (words, is_fresh) = worker_words::of(worker.pid).unzip();
        let is_in_question = names(worker.pid) || is_fresh.unwrap_or(!worker.may_end);
        // A process closes its descriptors, which is how its end is noticed, before it has ended.
        let has_ended = || worker.has_ended() || processes::is_exiting(worker.pid);
        (is_in_question && (words.is_some() || !was_not_killed) && has_ended()).then_some(Ended {
            name: worker.name,
            words,
        })
    });
    ended.collect()
}

/// Why a worker gives no stacks, and the state to show it in.
type Excuse = (State, String);

/// The workers, while they look at themselves.
#[derive(Default)]
pub struct Asked {
    calls: Vec<(Worker, Result<Call, Excuse>)>,
    awaited: BTreeMap<u32, u32>,
    left_out: usize,
    deadline: Option<Deadline>,
}

impl Asked {
    pub fn now(options: &Options) -> Self {
        let mut workers = current();
        if workers.is_empty() {
            return Self::default();
        }
        let awaited = list().awaited.clone();
        workers.sort_by_key(|it| !awaited.values().any(|&pid| pid == it.pid));
        let left_out = workers.split_off(workers.len().min(MOST_ASKED)).len();
        let request = match options.native {
            Native::All => Request::Native,
            _ => Request::Process(Question::Stacks),
        };
        let sockets = address::of_workers();
        let call = |worker: &Worker| {
            if worker.has_ended() {
                return Err((State::Exited, format!("process {} has ended", worker.pid)));
            }
            if let Some(why) = processes::halt(worker.pid) {
                return Err((State::Stopped, why));
            }
            let mut claimed = sockets.iter().filter(|it| it.0 == worker.pid);
            let call = claimed.find_map(|(pid, at)| Call::to_worker(*pid, at, request).ok());
            call.ok_or((State::Unknown, "it is starting, or cannot listen".into()))
        };
        let calls = workers.iter().map(|it| (it.clone(), call(it))).collect();
        Self {
            calls,
            awaited,
            left_out,
            deadline: Some(Deadline::after(options.timeout + MARGIN)),
        }
    }

    /// Marks the rank's threads that have waited for one worker since the question.
    pub fn mark_waiters(&self, own: &mut Snapshot) {
        let still = list().awaited.clone();
        for thread in &mut own.threads {
            let pid =
                (self.awaited.get(&thread.id)).filter(|&it| still.get(&thread.id) == Some(it));
            if let Some((worker, _)) = self.calls.iter().find(|it| Some(&it.0.pid) == pid) {
                thread.waits_for = Some(stage(worker));
            }
        }
    }

    pub fn items(self) -> Vec<Item> {
        let deadline = self.deadline.unwrap_or(Deadline::Now);
        let cut = format!("{} more workers are cut", self.left_out);
        let mut items = Vec::from_iter((self.left_out > 0).then_some(Item::Gap(cut)));
        for (worker, call) in self.calls {
            let silence = || (State::Unknown, format!("process {} is silent", worker.pid));
            let found = call.and_then(|call| snapshot_from(call, deadline).ok_or_else(silence));
            let mut snapshot = found.unwrap_or_else(|(state, why)| {
                items.push(Item::Gap(format!("{}: no stacks: {why}", worker.name)));
                without_stacks(state)
            });
            for main in snapshot.threads.iter_mut().filter(|it| it.is_main) {
                main.works_for = Some(stage(&worker));
            }
            for item in Item::of_process(snapshot, Some(&worker.name)) {
                if !items.contains(&item) {
                    items.push(item);
                }
            }
        }
        items
    }
}

fn snapshot_from(call: Call, deadline: Deadline) -> Option<Snapshot> {
    let reply = call.reply(deadline).ok()?;
    postcard::from_bytes(&reply.items.first()?.0).ok()
}

fn without_stacks(state: State) -> Snapshot {
    let main = Thread {
        is_main: true,
        state,
        ..Thread::default()
    };
    Snapshot {
        threads: vec![main],
        ..Snapshot::default()
    }
}

fn stage(worker: &Worker) -> Stage {
    Stage {
        id: 0,
        kind: WORKER_KIND.to_owned(),
        name: worker.name.clone(),
    }
}
