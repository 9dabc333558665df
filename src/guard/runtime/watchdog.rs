//! Keeps the deadline. Its thread takes no lock, allocates nothing and writes nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::os::{process, thread};
use crate::{Deadline, Result};

const UNARMED: u64 = u64::MAX;
const STACK: usize = 128 << 10;

struct Shared {
    start: Instant,
    /// Nanoseconds after `start`.
    due: AtomicU64,
    status: AtomicI32,
    is_dismissed: AtomicBool,
}

pub struct Watchdog {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start() -> Result<Self> {
        let shared = Arc::new(Shared {
            start: Instant::now(),
            due: UNARMED.into(),
            status: 1.into(),
            is_dismissed: false.into(),
        });
        let watched = Arc::clone(&shared);
        let thread = thread::spawn("unhang-deadline", STACK, move || {
            while !watched.is_dismissed.load(SeqCst) {
                match Duration::from_nanos(watched.due.load(SeqCst))
                    .checked_sub(watched.start.elapsed())
                {
                    Some(left) => std::thread::park_timeout(left),
                    None => process::exit_now(watched.status.load(SeqCst)),
                }
            }
        })?;
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }

    /// Ends the process with `status` at `due`, in place of whatever was set before.
    pub fn set(&self, due: Deadline, status: i32) {
        let due = match due {
            Deadline::Now => 0,
            Deadline::At(due) => (due - self.shared.start)
                .as_nanos()
                .try_into()
                .unwrap_or(UNARMED),
            Deadline::Never => UNARMED,
        };
        self.shared.status.store(status, SeqCst);
        if self.shared.due.swap(due, SeqCst) != due {
            self.thread
                .iter()
                .for_each(|thread| thread.thread().unpark());
        }
    }

    pub fn dismiss(&mut self) {
        self.shared.is_dismissed.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.dismiss();
    }
}
