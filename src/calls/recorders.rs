//! This process's recorders, and the doubts that hold for all of them.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use once_cell::race::OnceBox;

use super::{
    CallState, Doubt, Doubts, Entry, Group, GroupRecord, Record, Recorder, Repeats, Ticket,
};
use crate::os::fork::{Origin, PerProcess};
use crate::os::thread_id;
use crate::{Error, Result};

static PROCESS: PerProcess<Process> = PerProcess::new();
static MAY_MISS_CALLS: OnceBox<fn() -> bool> = OnceBox::new();

#[derive(Default)]
struct Process {
    groups: Mutex<Vec<Arc<Listed>>>,
    /// The first thread that used the engine.
    caller: AtomicUsize,
    doubts: AtomicU16,
    /// The calls of the recorders that are gone.
    retired: AtomicU64,
    /// What [`total`] last counted.
    counted: AtomicU64,
}

impl Process {
    fn groups(&self) -> MutexGuard<'_, Vec<Arc<Listed>>> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn meet(&self, thread: usize) {
        let is_doubted = Doubts(self.doubts.load(Relaxed)).has(Doubt::OtherThread);
        if !is_doubted && (self.caller.compare_exchange(0, thread, SeqCst, SeqCst)).is_err() {
            doubt_all(Doubt::OtherThread.into());
        }
    }
}

struct Listed {
    group: Group,
    rank: u32,
    recorder: Recorder,
}

/// A group's [`Recorder`], which [`recorded`] reads until this is dropped.
pub struct Registered {
    listed: Arc<Listed>,
    size: u32,
    process: &'static Process,
    origin: Origin,
}

impl Registered {
    /// Starts the record of a group in which this process has the rank `rank`.
    pub fn new(group: Group, rank: u32) -> Self {
        let (process, size) = (PROCESS.get(), group.members.count());
        note_thread();
        let listed = Arc::new(Listed {
            group,
            rank,
            recorder: Recorder::default(),
        });
        process.groups().push(Arc::clone(&listed));
        Self {
            listed,
            size,
            process,
            origin: Origin::current(),
        }
    }

    /// How many members the group has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    #[inline]
    fn for_this_thread(&self) -> Result<&Recorder> {
        self.origin.check()?;
        let thread = thread_id::current();
        if self.process.caller.load(Relaxed) != thread {
            self.process.meet(thread);
        }
        Ok(&self.listed.recorder)
    }

    /// See [`Recorder::add`].
    #[inline]
    pub fn add(&self, entry: &Entry) -> Result<Ticket> {
        Ok(self.for_this_thread()?.add(entry))
    }

    /// See [`Repeats`].
    pub fn repeats(&self) -> &Repeats {
        &self.listed.recorder.repeats
    }

    /// See [`Recorder::locate`].
    #[inline]
    pub fn locate(&self, ticket: Ticket, address: u64) {
        self.listed.recorder.locate(ticket, address);
    }

    /// See [`Recorder::update`].
    #[inline]
    pub fn update(&self, ticket: Ticket, state: CallState, doubts: Doubts) -> Result<()> {
        match self.for_this_thread()?.update(ticket, state, doubts) {
            true => Ok(()),
            false => Err(Error::invalid(
                "the ticket names no open call of this recorder; end each call once",
            )),
        }
    }

    /// See [`Recorder::doubt`].
    pub fn doubt(&self, doubts: Doubts) {
        note_thread();
        self.listed.recorder.doubt(doubts);
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let mut groups = self.process.groups();
            groups.retain(|other| !Arc::ptr_eq(other, &self.listed));
            (self.process.retired).fetch_add(self.listed.recorder.total(), Relaxed);
        }
    }
}

/// Counts this thread among those that use the engine, as it may well call it later. While another
/// one is blocked, it could still break the wait.
pub fn note_thread() {
    let (process, thread) = (PROCESS.get(), thread_id::current());
    if process.caller.load(Relaxed) != thread {
        process.meet(thread);
    }
}

/// Adds doubts to every group that this process records or will record.
pub fn doubt_all(doubts: Doubts) {
    PROCESS.get().doubts.fetch_or(doubts.0, SeqCst);
}

/// Has `may_miss_calls` asked whenever the record is read. A yes makes it incomplete for good.
pub fn check_with(may_miss_calls: fn() -> bool) {
    let _ = MAY_MISS_CALLS.set(Box::new(may_miss_calls));
}

/// How many calls the recorders have seen, sends and receives too. It only grows, and never waits.
/// `None` while there is no recorder, and none has seen a call.
pub fn total() -> Option<u64> {
    let process = PROCESS.get();
    let mut has_recorder = false;
    if let Ok(groups) = process.groups.try_lock() {
        let live: u64 = groups.iter().map(|it| it.recorder.total()).sum();
        (process.counted).store(live + process.retired.load(Relaxed), Relaxed);
        has_recorder = !groups.is_empty();
    }
    Some(process.counted.load(Relaxed)).filter(|&count| has_recorder || count > 0)
}

/// See [`Recorder::blocked_at`]. `None` too if several threads call the engine, as it may be any's.
pub fn blocked_at() -> Option<u64> {
    let process = PROCESS.get();
    let has_one_caller = !Doubts(process.doubts.load(Relaxed)).has(Doubt::OtherThread);
    let found = (process.groups().iter()).find_map(|it| it.recorder.blocked_at());
    found.filter(|_| has_one_caller)
}

/// What this process has recorded. It never waits for a thread that records a call.
pub fn recorded() -> Record {
    let process = PROCESS.get();
    if MAY_MISS_CALLS.get().is_some_and(|may_miss| may_miss()) {
        doubt_all(Doubt::Incomplete.into());
    }
    let groups = process.groups().clone();
    let read = groups.iter().map(|listed| {
        let mut progress = listed.recorder.read();
        progress.doubts |= Doubts(process.doubts.load(SeqCst));
        GroupRecord {
            group: listed.group.clone(),
            rank: listed.rank,
            progress,
        }
    });
    read.collect()
}
