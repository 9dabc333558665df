//! One guard among those that are nested in a job, and the protected sections that are open.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::options::{Hook, Options, Probe};
use super::settings::Settings;
use crate::sync::plain::lock;
use crate::{Error, Result, Status};

/// A hook that runs at most once.
pub struct HookSlot(Mutex<Option<Hook>>);

impl HookSlot {
    pub fn is_pending(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub fn take(&self) -> Option<Hook> {
        lock(&self.0).take()
    }

    pub fn run(&self) -> Result<()> {
        self.take().map_or(Ok(()), Hook::run)
    }

    fn identity(&self) -> Option<(usize, usize)> {
        lock(&self.0).as_ref()?.identity
    }
}

impl Hook {
    pub(super) fn run(self) -> Result<()> {
        catch_unwind(AssertUnwindSafe(self.run))
            .unwrap_or_else(|panic| Err(Error::from_panic(Status::Failed, &*panic)))
    }
}

/// Dropping it may run the user's release function, so that never happens under the job's lock.
pub struct Member {
    pub clean: HookSlot,
    pub abort: HookSlot,
    pub on_failure: HookSlot,
    pub print_stacks: Option<Arc<dyn Fn(bool) + Send + Sync>>,
    pub flush: Option<Arc<dyn Fn() + Send + Sync>>,
    pub probe: Option<Arc<dyn Fn() -> Probe + Send + Sync>>,
    /// `None` under `UNHANG_DISABLE`.
    pub settings: Option<Settings>,
    pub entered: Instant,
    has_left: AtomicBool,
}

impl Member {
    pub fn new(options: Options, settings: Option<Settings>) -> Self {
        let [clean, abort, on_failure] = [options.clean, options.abort, options.on_failure]
            .map(|hook| HookSlot(Mutex::new(hook)));
        let Options {
            print_stacks,
            flush,
            probe,
            ..
        } = options;
        Self {
            clean,
            abort,
            on_failure,
            print_stacks,
            flush,
            probe,
            settings,
            entered: Instant::now(),
            has_left: false.into(),
        }
    }

    fn hooks(&self) -> [&HookSlot; 3] {
        [&self.clean, &self.abort, &self.on_failure]
    }

    /// Leaves to `outer` each hook that both were given.
    pub fn defer_to(&self, outer: &Self) {
        for (mine, theirs) in self.hooks().into_iter().zip(outer.hooks()) {
            if mine.identity().is_some() && mine.identity() == theirs.identity() {
                mine.take();
            }
        }
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.has_left.load(SeqCst)
    }

    /// True for the first caller only.
    pub fn leave(&self) -> bool {
        !self.has_left.swap(true, SeqCst)
    }
}

pub struct OpenSection {
    pub id: u64,
    pub opened: Instant,
    /// It holds the exit until this long after the failure.
    pub limit: Duration,
    pub is_collective: bool,
    /// The thread that it ends with, unless it goes on in the background.
    pub thread: Option<i64>,
}
