//! The rendezvous of ranks that all have a guard: one nonblocking all-gather of their cards.
//!
//! Nobody waits long for a late rank: the gather is then completed from later steps. An MPI error
//! costs the lifeline, never the job.

use std::time::Duration;

use super::engine::Caller;
use crate::guard::Rendezvous;
use crate::os::monitor::Monitor;
use crate::os::output;
use crate::{Deadline, Error, Result};

const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_micros(200);

enum State {
    Unstarted,
    Pending,
    Done(Vec<String>),
    Failed(String),
}

pub struct Gather {
    caller: Caller,
    patience: Duration,
    state: Monitor<State>,
}

impl Gather {
    pub fn new(caller: Caller, join: Option<Duration>) -> Self {
        Self {
            caller,
            patience: join.map_or(LONGEST_WAIT, |join| join.min(LONGEST_WAIT)),
            state: Monitor::new(State::Unstarted),
        }
    }

    /// Starts it, unless it has been started. Every rank must, even with an empty card.
    pub fn start(&self, card: &str) {
        let is_due = matches!(*self.state.lock(), State::Unstarted);
        if let Some(engine) = self.caller.get().filter(|_| is_due) {
            self.settle(engine.start_gather(card).map(|()| None));
        }
    }

    /// Advances it, and gives whether this thread should do so again.
    pub fn poll(&self) -> bool {
        let is_pending = || matches!(*self.state.lock(), State::Pending);
        let engine = self.caller.get().filter(|_| is_pending());
        engine.inspect(|engine| self.settle(engine.gathered()));
        engine.is_some() && is_pending()
    }

    pub fn wait(&self, deadline: Deadline) {
        while self.poll() && !deadline.has_passed() {
            std::thread::sleep(PAUSE);
        }
    }

    fn settle(&self, progress: Result<Option<Vec<String>>>) {
        let state = match progress {
            Ok(cards) => cards.map_or(State::Pending, State::Done),
            Err(why) => {
                output::warn(&format!("no lifeline, as {why}"));
                State::Failed(why.to_string())
            }
        };
        *self.state.lock() = state;
    }
}

impl Rendezvous for Gather {
    fn publish(&self, card: &str) -> Result<()> {
        self.start(card);
        if !card.is_empty() {
            self.wait(Deadline::after(self.patience));
        }
        Ok(())
    }

    fn lookup(&self, rank: u32) -> Result<Option<String>> {
        match &*self.state.lock() {
            State::Unstarted | State::Pending => Ok(None),
            State::Done(cards) => {
                Ok((cards.get(rank as usize).cloned()).filter(|it| !it.is_empty()))
            }
            State::Failed(why) => Err(Error::failed(why.clone())),
        }
    }
}
