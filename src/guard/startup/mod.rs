//! The time before the lifeline is whole: a failure reaches the ranks that wait for the engine to
//! start, and they say whom they wait for.
//!
//! Word travels through the engine's store, which no rank touches before it waits or has failed.
//! Nothing here listens on a port, or changes what the engine does.
//!
//! It may import the rest of `guard`, `status`, `diagnose` and `launcher`.

pub(crate) mod board;
mod place;
mod rules;
mod staying;
mod store;
mod teller;
mod waiter;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::place::Place;
use self::waiter::Wait;
use super::policy::Event;
use super::runtime::active;
use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::thread;
use crate::rank::Rank;
use crate::{Deadline, Error, Result, Status};

const STACK: usize = 512 << 10;

#[derive(Default)]
struct Startup {
    /// The latest wait for the engine.
    wait: Option<Arc<Wait>>,
    has_failed: bool,
    is_telling: bool,
}

static STARTUP: PerProcess<Monitor<Startup>> = PerProcess::new();

/// This rank is about to wait for the others, at most for `timeout`, at a store. What is left out
/// comes from the variables. It does nothing once start-up is over, or with no guard.
pub fn begin(master: Option<(String, u16)>, rank: Option<Rank>, timeout: Duration) {
    let (Some(runtime), Some(place)) = (active::get(), Place::new(master, rank)) else {
        return;
    };
    let wait = Arc::new(Wait::new(place, timeout));
    let mut startup = STARTUP.get().lock();
    if !(startup.wait.as_ref()).is_some_and(|last| last.is_back.load(SeqCst)) {
        startup.wait = Some(Arc::clone(&wait));
        drop(startup);
        let _ = thread::spawn("unhang-startup", STACK, move || {
            waiter::run(&wait, &runtime)
        });
    }
}

/// The engine's call has returned, or has failed. NCCL's returns before the others have come.
pub fn end(has_group: bool) {
    let wait = STARTUP.get().lock().wait.clone();
    if let Some((wait, runtime)) = wait.zip(active::get()) {
        let flag = if has_group {
            &wait.is_back
        } else {
            &wait.is_given_up
        };
        runtime.update(|_| flag.store(true, SeqCst));
    }
}

/// The script has ended. If it has failed at start-up, a thread goes on to tell the other ranks.
pub fn script_ended(may_make_group: bool) {
    let Some(runtime) = active::get() else { return };
    let Some(outcome) = runtime.outcome() else {
        return runtime.send(Event::ScriptEnded);
    };
    let mut startup = STARTUP.get().lock();
    let wait = startup.wait.clone();
    let is_first = !std::mem::replace(&mut startup.has_failed, true);
    drop(startup);
    let is_over = wait.as_ref().is_some_and(|wait| wait.is_over.load(SeqCst));
    let state = runtime.read();
    let is_whole = state.has_lifeline() && state.lifeline_outcome().is_some();
    drop(state);
    // The engine's own error is no news, and may mean that the store is another job's.
    if !is_first || is_over || is_whole || !outcome.is_local || outcome.cause.is_symptom {
        return;
    }
    let Some(teller) = teller::Teller::new(runtime, &outcome.cause, wait, may_make_group) else {
        return;
    };
    let set_telling = |is_telling| {
        STARTUP.get().lock().is_telling = is_telling;
        STARTUP.get().notify();
    };
    set_telling(true);
    let tell = move || {
        crate::sync::clean_up(|| teller.run());
        set_telling(false);
    };
    if thread::spawn("unhang-startup", STACK, tell).is_err() {
        set_telling(false);
    }
}

/// Waits for that thread.
pub fn wait_until_told(deadline: Deadline) -> Result<()> {
    match (STARTUP.get().wait(deadline, |it| !it.is_telling)).is_telling {
        true => Err(Error::fixed(
            Status::Timeout,
            "the other ranks have not been told yet",
        )),
        false => Ok(()),
    }
}
