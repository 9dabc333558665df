//! Starts threads for user code. Each is in the census before it runs, and the exit knows of it.

use std::sync::Arc;

use super::role::Role;
use super::threads::{self, Thread};
use super::{Kind, Listed, Listing, State, Stats, current, exit};
use crate::os::join::Joinable;
use crate::os::thread;
use crate::sync::clean_up;
use crate::{Deadline, Result};

impl Thread {
    /// `body` is dropped if the system refuses.
    pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Self> {
        exit::arm();
        threads::join_finished(Deadline::Now);
        let this = Self::new(name);
        let listing = Listing::new(Kind::Thread, name, Arc::new(this.clone()));
        let own = this.clone();
        let handle = thread::spawn(name, thread::USER_STACK, move || {
            own.run(listing, || current::run_as(own.clone(), || clean_up(body)));
        })?;
        this.offer(Joinable::new(handle));
        Ok(this)
    }
}

impl Listed for Thread {
    fn describe(&self, stats: &mut Stats) {
        stats.threads = 1;
        if self.is_stuck() {
            stats.state = State::Stuck;
        } else if self.told_to_stop().is_some() {
            stats.state = State::Cancelled;
        }
    }

    fn role(&self) -> Option<&Role> {
        Some(self.role())
    }

    fn wait_if_stopping(&self, deadline: Deadline) -> Vec<Thread> {
        let stopping = self.told_to_stop().map(|_| self);
        threads::not_joined(stopping, deadline)
    }
}
