//! Waits for the threads that the census lists. One that was waited for is really gone; one that was not leaves
//! the census by itself, and is joined by whoever comes next.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::role::Role;
use crate::os::fork::PerProcess;
use crate::os::join::Joinable;
use crate::os::{output, thread_id};
use crate::sync::hooks::Blocking;
use crate::sync::{AtomicBool, Event, Mutex, lock};
use crate::{Deadline, Error, Result, Status};

/// How long dropping an object waits for its threads, unless its options say otherwise.
pub(crate) const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// The wait for a thread that has sat out another's deadline already.
pub(crate) const LAST_CHANCE: Duration = Duration::from_millis(20);

/// The most threads that a message names.
const MOST_NAMED: usize = 16;

#[derive(Default)]
struct Endings {
    /// Threads whose work is over, until they are joined.
    finished: Vec<Thread>,
    /// The start and the length of the last wait that ran out.
    expired: Option<(Instant, Duration)>,
}

fn endings() -> &'static Mutex<Endings> {
    static ENDINGS: PerProcess<Mutex<Endings>> = PerProcess::new();
    ENDINGS.get()
}

/// A handle to a listed thread. Dropping it does nothing to the thread.
#[derive(Clone)]
pub(crate) struct Thread(Arc<Record>);

#[derive(Default)]
struct Record {
    name: String,
    id: OnceLock<usize>,
    told_to_stop: OnceLock<Instant>,
    is_stuck: AtomicBool,
    is_finished: AtomicBool,
    is_joined: AtomicBool,
    /// Empty while someone joins.
    handle: Mutex<Option<Joinable>>,
    changed: Event,
    role: Role,
}

impl PartialEq for Thread {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Thread {
    pub(super) fn new(name: &str) -> Self {
        Self(Arc::new(Record {
            name: name.to_owned(),
            ..Record::default()
        }))
    }

    pub(crate) fn kernel_id(&self) -> u32 {
        self.role().read().0
    }

    pub(super) fn role(&self) -> &Role {
        &self.0.role
    }

    /// The life of the thread itself, which leaves the census with `listing`.
    pub(super) fn run(&self, listing: impl Sized, body: impl FnOnce()) {
        self.0.id.get_or_init(thread_id::current);
        body();
        join_finished(Deadline::Now);
        // In this order, a waiter finds the thread in the census or among the finished.
        lock(endings()).finished.push(self.clone());
        drop(listing);
        self.0.is_finished.store(true, SeqCst);
        self.0.changed.notify_all();
    }

    pub(super) fn offer(&self, handle: Joinable) {
        *lock(&self.0.handle) = Some(handle);
        self.0.changed.notify_all();
    }

    /// Records that its owner has signalled it, so that waits for all threads include it.
    pub(crate) fn note_told_to_stop(&self) {
        self.0.told_to_stop.get_or_init(Instant::now);
    }

    pub(crate) fn told_to_stop(&self) -> Option<Instant> {
        self.0.told_to_stop.get().copied()
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.0.is_finished.load(SeqCst)
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.is_running() && self.0.is_stuck.load(SeqCst)
    }

    /// For a pool's worker that has come back from a stopped map, and goes on to other work.
    pub(crate) fn note_unstuck(&self) {
        self.0.is_stuck.store(false, SeqCst);
    }

    /// It holds in thread-local destructors too. Once a thread is joined, another may get its id.
    pub(crate) fn is_current(&self) -> bool {
        self.0.id.get() == Some(&thread_id::current()) && !self.0.is_joined.load(SeqCst)
    }

    /// Waits until the thread is gone, and returns whether it is. It never waits for itself.
    pub(crate) fn join(&self, deadline: Deadline) -> bool {
        let record = &*self.0;
        let is_joined = || record.is_joined.load(SeqCst);
        let can_join = || !self.is_running() && lock(&record.handle).is_some();
        while !is_joined() && !self.is_current() {
            if !record.changed.sleep(deadline, || is_joined() || can_join()) {
                return false;
            }
            let Some(handle) = lock(&record.handle).take() else {
                continue;
            };
            let _blocking = (deadline != Deadline::Now).then(Blocking::begin);
            if let Err(handle) = handle.join(deadline) {
                self.offer(handle);
                return false;
            }
            record.is_joined.store(true, SeqCst);
            record.changed.notify_all();
            lock(endings()).finished.retain(|thread| thread != self);
        }
        true
    }
}

/// Joins each of `threads`, and returns those that are left.
pub(crate) fn not_joined<'a>(
    threads: impl IntoIterator<Item = &'a Thread>,
    deadline: Deadline,
) -> Vec<Thread> {
    let left = threads.into_iter().filter(|thread| !thread.join(deadline));
    left.cloned().collect()
}

pub(super) fn join_finished(deadline: Deadline) -> Vec<Thread> {
    let finished = lock(endings()).finished.clone();
    not_joined(&finished, deadline)
}

/// The outcome of a wait for threads that were told to stop. Those `left` are stuck, if they had
/// any time at all.
pub(crate) fn mark_stuck(left: Vec<Thread>, deadline: Deadline) -> Result<()> {
    if deadline != Deadline::Now {
        for thread in &left {
            thread.0.is_stuck.store(true, SeqCst);
        }
    }
    still_running(left)
}

/// A timeout that names the threads, if there are any.
pub(crate) fn still_running(mut threads: Vec<Thread>) -> Result<()> {
    threads.sort_by(|a, b| (&a.0.name, Arc::as_ptr(&a.0)).cmp(&(&b.0.name, Arc::as_ptr(&b.0))));
    threads.dedup();
    let named = threads.iter().take(MOST_NAMED);
    let names: Vec<_> = named.map(|thread| format!("{:?}", thread.0.name)).collect();
    let names = names.join(", ");
    let message = match threads.len() {
        0 => return Ok(()),
        1 => format!("thread {names} is still in user code"),
        2..=MOST_NAMED => format!("threads {names} are still in user code"),
        all => format!("{all} threads are still in user code, among them {names}"),
    };
    Err(Error::new(Status::Timeout, message))
}

pub(super) fn note_expired(start: Instant, timeout: Duration) {
    if timeout > LAST_CHANCE {
        lock(endings()).expired = Some((start, timeout));
    }
}

/// The bounded wait of an object that is dropped, with a report of the threads that are stuck.
///
/// Objects that were `signalled` together share one deadline, even when dropped one by one.
pub(crate) fn wait_or_report(
    timeout: Duration,
    signalled: Option<Instant>,
    wait: impl FnOnce(Deadline) -> Vec<Thread>,
) {
    if timeout.is_zero() {
        return;
    }
    let expired = lock(endings()).expired;
    let has_had_its_time = (signalled.zip(expired))
        .is_some_and(|(signalled, (start, length))| signalled <= start && timeout <= length);
    let allowed = match has_had_its_time {
        true => timeout.min(LAST_CHANCE),
        false => timeout,
    };
    let start = Instant::now();
    let left = wait(Deadline::after(allowed));
    if !left.is_empty() {
        note_expired(start, allowed);
        report(left, timeout);
    }
}

/// Marks and names the threads that have outstayed `timeout`, if there are any.
pub(crate) fn report(left: Vec<Thread>, timeout: Duration) {
    if let Err(stuck) = mark_stuck(left, Deadline::Never) {
        output::warn(&format!(
            "stuck: {stuck} after {timeout:?}, and will clean up on return. To stop sooner, check for cancellation in long callbacks, and give a blocking source an interrupt"
        ));
    }
}
