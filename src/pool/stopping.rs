//! Waits for a map that has ended. The waiter runs none of the map's user code, so its deadline holds.

use std::time::Duration;

use super::mapping::Mapping;
use super::state::{self, Role};
use crate::os::thread_id;
use crate::registry::{Thread, threads};
use crate::sync::lock;
use crate::{Deadline, Result};

/// How long the cleaning up is left to the pool's workers, before a thread is started for it.
const WORKERS_FIRST: Duration = Duration::from_millis(10);

impl<I: Send + 'static, O: Send + 'static> Mapping<I, O> {
    fn own_threads(&self) -> impl Iterator<Item = &Thread> {
        let cleaner = self.cleaner.get().into_iter().flatten();
        cleaner.chain(self.reader.get())
    }

    pub(super) fn active_threads(&self) -> Vec<Thread> {
        let state = lock(&self.state);
        let participants = state
            .participants
            .iter()
            .filter_map(|it| it.thread.as_ref());
        let own = self.own_threads().filter(|own| own.is_running());
        participants.chain(own).cloned().collect()
    }

    fn start_cleaner_if_needed(&self) {
        let state = lock(&self.state);
        let is_needed = state.is_stopped() && state.has_work();
        drop(state);
        if is_needed && let Some(own) = self.own.upgrade() {
            self.cleaner.get_or_init(|| {
                let name = format!("{}-close", self.pool.name);
                let thread = Thread::spawn(&name, move || own.assist(Role::Cleaner));
                thread.ok().inspect(Thread::note_told_to_stop)
            });
        }
    }

    /// Waits until it has finished and its threads are gone, or returns those that hold that up.
    pub(super) fn wait_for_end(&self, deadline: Deadline) -> Result<(), Vec<Thread>> {
        let thread_id = thread_id::current();
        let is_inside = (lock(&self.state).participants.iter()).any(|it| it.thread_id == thread_id);
        if is_inside || self.own_threads().any(Thread::is_current) {
            return Ok(());
        }
        let (finished, is_finished) = (&self.events.finished, || self.has(state::FINISHED));
        let soon = match self.pool.is_own_thread() {
            true => Deadline::Now,
            false => deadline.min(Deadline::after(WORKERS_FIRST)),
        };
        if !finished.sleep(soon, is_finished) && deadline != Deadline::Now {
            self.start_cleaner_if_needed();
        }
        if !finished.sleep(deadline, is_finished) {
            return Err(self.active_threads());
        }
        let mut left = threads::not_joined(self.own_threads(), deadline);
        // This map may have been all that kept a closed pool's threads.
        let pool = &self.pool;
        if pool.has_dismissed_workers() && !pool.has_jobs() && !pool.is_own_thread() {
            left.extend(pool.join(deadline));
        }
        left.is_empty().then_some(()).ok_or(left)
    }
}
