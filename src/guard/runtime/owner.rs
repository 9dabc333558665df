//! The lock round the guard's state, and the thread that serves its lifeline and its timers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::output::Output;
use super::state::State;
use crate::guard::config::Settings;
use crate::guard::policy::{Event, History, Outcome};
use crate::os::monitor::{Locked, Monitor};
use crate::os::poll::{Poll, Waker};
use crate::os::signals::fatal;
use crate::os::{thread, wakeup};
use crate::{Deadline, Error, Result, Status};

const STACK: usize = 512 << 10;
/// How long to wait for tasks, which may be stuck in the user's code.
pub const TASK_PATIENCE: Duration = Duration::from_secs(1);
/// The program may close the waker, or install a handler, and nothing tells of either.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const PAUSE_AFTER_TROUBLE: Duration = Duration::from_millis(100);

pub struct Runtime {
    state: Monitor<State>,
    output: Output,
    thread: Monitor<Option<JoinHandle<()>>>,
}

fn install_waker() -> std::io::Result<Arc<Waker>> {
    let waker = Arc::new(Waker::new()?);
    wakeup::install(Some(Arc::clone(&waker)));
    Ok(waker)
}

impl Runtime {
    pub(super) fn start(settings: &Settings, history: History) -> Result<Arc<Self>> {
        let output = Output::new();
        let state = Monitor::new(State::new(settings, history, output.clone())?);
        let runtime = Arc::new(Self {
            state,
            output,
            thread: Monitor::default(),
        });
        let waker = install_waker().map_err(|why| {
            Error::new(
                Status::Exhausted,
                format!("cannot start the guard: {why}; raise ulimit -n"),
            )
        })?;
        let served = Arc::clone(&runtime);
        let thread = thread::spawn("unhang-guard", STACK, move || served.serve(waker));
        *runtime.thread.lock() = Some(thread.inspect_err(|_| wakeup::install(None))?);
        Ok(runtime)
    }

    fn serve(&self, waker: Arc<Waker>) {
        let (mut poll, mut waker) = (Poll::default(), Some(waker));
        loop {
            waker = waker
                .filter(|waker| waker.reset())
                .or_else(|| install_waker().ok());
            let mut state = self.lock();
            // After a bug of ours the lifeline must stay open, or the others would take us for lost.
            let turn = catch_unwind(AssertUnwindSafe(|| state.turn(&mut poll)));
            let until = turn.unwrap_or_else(|_| {
                poll.clear();
                Deadline::after(PAUSE_AFTER_TROUBLE)
            });
            let is_done = state.policy().is_over() && !state.has_lifeline();
            self.release(state);
            if is_done {
                return wakeup::install(None);
            }
            waker.iter().for_each(|waker| poll.watch(waker.fd(), false));
            let longest = waker
                .as_ref()
                .map_or(PAUSE_AFTER_TROUBLE, |_| LONGEST_SLEEP);
            poll.wait(until.min(Deadline::after(longest)));
        }
    }

    fn release(&self, state: Locked<'_, State>) {
        self.state.notify();
        drop(state);
        self.output.write_stranded();
    }

    /// For reading. A change goes through [`Runtime::update`].
    pub fn read(&self) -> impl std::ops::Deref<Target = State> + '_ {
        self.lock()
    }

    fn lock(&self) -> Locked<'_, State> {
        self.state.lock()
    }

    /// Makes a change, and has the guard's thread and all who wait look again.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        fatal::wait_if_dying();
        let mut state = self.lock();
        let result = change(&mut state);
        wakeup::wake();
        self.release(state);
        result
    }

    pub fn send(&self, event: Event) {
        self.update(|state| state.send(event));
    }

    /// It wakes nobody, as trainers call it in every step.
    pub fn set_label(&self, label: String) {
        self.lock().set_label(label);
    }

    pub fn say(&self, message: &str) {
        self.update(|state| state.say(message));
    }

    /// Waits until `is_done`, the deadline, or the end of the job.
    pub fn wait(
        &self,
        deadline: Deadline,
        is_done: impl Fn(&State) -> bool,
    ) -> impl std::ops::Deref<Target = State> + '_ {
        let state = (self.state).wait(deadline, |state| state.policy().is_over() || is_done(state));
        if !fatal::is_dying() {
            return state;
        }
        drop(state);
        fatal::wait_if_dying();
        self.lock()
    }

    /// The failure, if there is one. The wait for its cause to settle is short.
    pub fn outcome(&self) -> Option<Outcome> {
        self.wait(Deadline::Never, |state| !state.policy().is_settling())
            .policy()
            .outcome()
    }

    pub fn wait_until_printed(&self, patience: Duration) {
        self.output.wait_until_printed(Deadline::after(patience));
    }

    pub fn wait_until_filed(&self, patience: Duration) {
        self.output.wait_until_filed(Deadline::after(patience));
    }

    pub fn wait_until_cancelled(&self, patience: Duration) {
        let canceller = self.lock().canceller();
        canceller.drain(Deadline::after(patience));
    }

    /// For a process that is exiting with its lifeline open.
    pub fn withdraw_card(&self) {
        let patience = self.read().policy().limits().last_output();
        let executor = self.lock().withdraw();
        executor.drain(Deadline::after(patience.min(TASK_PATIENCE)));
    }

    /// Ends its threads and sockets. Gives what is left to do, which may run the user's code.
    pub(super) fn stop(&self) -> impl FnOnce() + use<> {
        self.update(|state| {
            state.leave_lifeline();
            state.send(Event::End);
        });
        let thread = self.thread.lock().take();
        let _ = thread.map(JoinHandle::join);
        let wait_for_snapshot = self.lock().stop_responding();
        let (executors, users) = self.lock().dismantle();
        move || {
            let patience = Deadline::after(TASK_PATIENCE);
            wait_for_snapshot(patience);
            executors
                .iter()
                .for_each(|executor| executor.drain(patience));
            drop(users);
        }
    }
}
