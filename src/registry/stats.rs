//! What the census says about one object.

use std::ffi::CStr;
use std::time::Duration;

use serde_json::json;

/// What an object is. The values are those of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum Kind {
    /// A queue, until both its ends are gone.
    Queue = 1,
    /// A pool of workers.
    Pool,
    /// A prefetcher.
    Prefetch,
    /// A map on a pool.
    Map,
    /// One thread of another object.
    Thread,
    /// A progress bar.
    Progress,
    /// A feed of batches to a GPU.
    Feed,
}

/// How an object is doing. The values are those of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum State {
    /// At work, or ready for it.
    Running = 1,
    /// It takes nothing new.
    Closed,
    /// It was told to stop.
    Cancelled,
    /// User code failed.
    Failed,
    /// It was told to stop, and user code kept a thread past the deadline.
    Stuck,
}

impl Kind {
    pub(crate) const NAMES: [&CStr; 7] = [
        c"queue",
        c"pool",
        c"prefetch",
        c"map",
        c"thread",
        c"progress",
        c"feed",
    ];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize - 1].to_str().unwrap_or_default()
    }

    /// `given`, or this kind's name if that is empty.
    pub(crate) fn name_unless(self, given: &str) -> &str {
        if given.is_empty() { self.name() } else { given }
    }
}

impl State {
    pub(crate) const NAMES: [&CStr; 5] = [c"running", c"closed", c"cancelled", c"failed", c"stuck"];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize - 1].to_str().unwrap_or_default()
    }
}

/// One object at one moment. The counts of a busy object may be an item apart.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Unique in this process, and larger for a younger object.
    pub id: u64,
    /// What it is.
    pub kind: Kind,
    /// How it is doing.
    pub state: State,
    /// The name that it was given, or else its kind's.
    pub name: String,
    /// The time since it was made.
    pub age: Duration,
    /// The bound on its items. For a pool, its workers.
    pub capacity: u64,
    /// Items that wait for a consumer. For a pool, jobs that are not done.
    pub queued: u64,
    /// Items put in. For a pool, jobs submitted.
    pub produced: u64,
    /// Items taken out. For a pool, jobs done.
    pub consumed: u64,
    /// Time spent waiting for room. When this grows, the consumer is the slow side.
    pub producer_wait: Duration,
    /// Time spent waiting for items, or by a pool's workers for work. When this grows, the producer
    /// is the slow side.
    pub consumer_wait: Duration,
    /// Its threads that still run. Each is listed by itself too.
    pub threads: u64,
    /// Page-locked host memory that it holds.
    pub pinned_bytes: u64,
    /// GPU memory that it holds.
    pub device_bytes: u64,
}

impl Stats {
    pub(super) fn new(id: u64, kind: Kind, name: String, age: Duration) -> Self {
        Self {
            id,
            kind,
            state: State::Running,
            name,
            age,
            capacity: 0,
            queued: 0,
            produced: 0,
            consumed: 0,
            producer_wait: Duration::ZERO,
            consumer_wait: Duration::ZERO,
            threads: 0,
            pinned_bytes: 0,
            device_bytes: 0,
        }
    }
}

pub(crate) fn nanoseconds(time: Duration) -> i64 {
    time.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// A census as a JSON array, with the field names of the C struct `unhang_stats`.
pub fn to_json(census: &[Stats]) -> String {
    let object = |stats: &Stats| {
        json!({
            "id": stats.id,
            "kind": stats.kind.name(),
            "state": stats.state.name(),
            "name": stats.name,
            "age_ns": nanoseconds(stats.age),
            "capacity": stats.capacity,
            "queued": stats.queued,
            "produced": stats.produced,
            "consumed": stats.consumed,
            "producer_wait_ns": nanoseconds(stats.producer_wait),
            "consumer_wait_ns": nanoseconds(stats.consumer_wait),
            "threads": stats.threads,
            "pinned_bytes": stats.pinned_bytes,
            "device_bytes": stats.device_bytes,
        })
    };
    serde_json::Value::from_iter(census.iter().map(object)).to_string()
}
