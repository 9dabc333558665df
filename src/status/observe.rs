//! What a process says of its threads, and the short-lived thread on which it looks at them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::stillness::still_for;
use super::workers::Asked;
use crate::diagnose::Item;
use crate::inspect::{self, Native};
use crate::os::bare_thread;
use crate::os::join::Joinable;
use crate::os::monitor::Monitor;
use crate::os::process;
use crate::registry::dead_threads;
use crate::{Deadline, calls};

const SITE_PATIENCE: Duration = Duration::from_millis(400);

/// Whoever asks for native frames wants their lines, and no lifeline's deadline applies.
const PATIENCE_WITH_NATIVE: Duration = Duration::from_secs(4);

pub const THREAD: &std::ffi::CStr = c"unhang-status";

pub fn options(native: Native) -> inspect::Options {
    let mut options = inspect::Options {
        native,
        ..inspect::Options::default()
    };
    if native == Native::All {
        options.timeout = PATIENCE_WITH_NATIVE;
    }
    options
}

/// This process's items and its workers'. It may take seconds, so the guard's thread never calls it.
pub fn items(native: Native) -> Vec<Item> {
    items_with(Asked::now(&options(native)), native)
}

fn items_with(workers: Asked, native: Native) -> Vec<Item> {
    let mut snapshot = inspect::snapshot(&options(native));
    workers.mark_waiters(&mut snapshot);
    let executable = std::env::current_exe().unwrap_or_default();
    let mut items = vec![
        Item::Host(process::host_name()),
        Item::program(&snapshot, &executable.to_string_lossy()),
        Item::still(still_for(&snapshot)),
    ];
    items.extend(dead_threads::latest().into_iter().map(Item::Dead));
    let main = snapshot.threads.iter().find(|thread| thread.is_main);
    if main.is_some_and(|thread| thread.stack.frames.is_empty()) {
        items.extend(site());
    }
    items.extend(Item::of_process(snapshot, None));
    items.extend(workers.items());
    items
}

/// Where the trainer made the call that it spins in.
fn site() -> Option<Item> {
    let address = calls::blocked_at()?.checked_sub(1)?;
    let frames = inspect::name([address].into(), SITE_PATIENCE)?.remove(&address)?;
    (frames.into_iter().rfind(|frame| !frame.is_library)).map(Item::Site)
}

/// A look at this process, such as [`items`], that is under way.
pub struct Observation {
    pub started: Instant,
    /// One of Rust's own would not start while another thread is stuck in a library's constructor.
    thread: Option<Joinable>,
    result: Arc<Monitor<Option<Vec<Item>>>>,
}

impl Observation {
    /// Calls `wake` once the result is there.
    pub fn start(look: impl FnOnce() -> Vec<Item> + Send + 'static, wake: fn()) -> Self {
        let gap = |why: &str| vec![Item::Gap(format!("no stacks: {why}"))];
        let result = Arc::new(Monitor::new(None));
        let shared = Arc::clone(&result);
        let look = move || {
            let found = catch_unwind(AssertUnwindSafe(look));
            *shared.lock() = Some(found.unwrap_or_else(|_| gap("unhang has a bug")));
            wake();
        };
        // Starting a thread would keep the caller, the guard's own thread, for as long as that lasts.
        let in_loader = inspect::sleeper_in_loader();
        let thread = in_loader.map_or_else(|| bare_thread::spawn(THREAD, look), |_| None);
        if in_loader.is_some() {
            let mut found = items_with(Asked::default(), Native::None);
            let why = "no native frames and no workers: a thread sleeps in the dynamic loader";
            found.push(Item::Gap(why.to_owned()));
            *result.lock() = Some(found);
        } else if thread.is_none() {
            *result.lock() = Some(gap("no thread can be started"));
        }
        Self {
            started: Instant::now(),
            thread,
            result,
        }
    }

    pub fn is_done(&self) -> bool {
        self.result.lock().is_some()
    }

    /// The result, once. It never waits.
    pub fn take(&self) -> Option<Vec<Item>> {
        self.result.lock().take()
    }

    /// Whether its thread is gone by then.
    pub fn join(&mut self, deadline: Deadline) -> bool {
        self.thread = (self.thread.take()).and_then(|thread| thread.join(deadline).err());
        self.thread.is_none()
    }
}
