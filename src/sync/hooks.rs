//! A thread's hooks. Each wait in the library runs between `before_wait` and `after_wait`, once
//! however deeply waits nest.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::user_code::{clean_up, contain};
use crate::Result;
use crate::os::fork::Origin;

/// Code that runs on each thread of a pool or a prefetcher, around its work.
pub trait ThreadHooks: Send + Sync + 'static {
    /// Runs first. A failure breaks the pool or the prefetcher, and later results carry it.
    fn start(&self, _worker_index: usize) -> Result<()> {
        Ok(())
    }

    /// Runs last, if `start` succeeded.
    fn stop(&self, _worker_index: usize) {}

    /// Runs before the thread waits in the library, also from inside a callback.
    fn before_wait(&self) {}

    /// Runs after each `before_wait`, before any other user code on this thread.
    fn after_wait(&self) {}

    /// Whether `before_wait` lets go of a lock that the consumer needs too, as Python's GIL is. The
    /// threads then take turns in runs of items, so that the lock seldom changes hands.
    fn shares_a_lock(&self) -> bool {
        false
    }
}

pub(crate) type Hooks = Option<Arc<dyn ThreadHooks>>;

pub(crate) fn shares_a_lock(hooks: &Hooks) -> bool {
    hooks.as_ref().is_some_and(|hooks| hooks.shares_a_lock())
}

struct Installed {
    hooks: Arc<dyn ThreadHooks>,
    origin: Origin,
    is_blocking: bool,
}

thread_local! {
    /// It has no destructor, so it is still there when a worker calls `exit`.
    static INSTALLED: RefCell<ManuallyDrop<Option<Installed>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Runs `body` between the start and stop hooks, and tells it whether the start succeeded.
pub(crate) fn run_with_hooks(hooks: Hooks, index: usize, body: impl FnOnce(Result<()>)) {
    let Some(hooks) = hooks else {
        return body(Ok(()));
    };
    if let Err(failure) = contain(|| hooks.start(index)) {
        return body(Err(failure));
    }
    INSTALLED.set(ManuallyDrop::new(Some(Installed {
        hooks: hooks.clone(),
        origin: Origin::current(),
        is_blocking: false,
    })));
    body(Ok(()));
    INSTALLED.with_borrow_mut(|installed| **installed = None);
    clean_up(|| hooks.stop(index));
}

/// The time between `before_wait` and `after_wait`. An inner one does nothing.
pub(crate) struct Blocking(Hooks);

impl Blocking {
    pub(crate) fn begin() -> Self {
        let hooks = INSTALLED.with_borrow_mut(|installed| {
            // A forked child has no hooks, whichever thread forked.
            let own = installed.as_mut().filter(|it| !it.origin.is_inherited())?;
            (!std::mem::replace(&mut own.is_blocking, true)).then(|| own.hooks.clone())
        });
        if let Some(hooks) = &hooks {
            clean_up(|| hooks.before_wait());
        }
        Self(hooks)
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        if let Some(hooks) = &self.0 {
            clean_up(|| hooks.after_wait());
            INSTALLED.with_borrow_mut(|own| own.iter_mut().for_each(|it| it.is_blocking = false));
        }
    }
}
