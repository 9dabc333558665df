//! The process's one active runtime: how it starts, is connected to the other ranks, and ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::connection::Meeting;
use super::member::Member;
use super::owner::Runtime;
use super::steps::STEPS;
use crate::guard::config::Settings;
use crate::guard::policy::History;
use crate::lifeline::NetworkOptions;
use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::signals;
use crate::rank::Rank;
use crate::{Deadline, Error, Result, Status};

#[derive(Default)]
struct Process {
    active: Monitor<Option<Arc<Runtime>>>,
    /// Held while a runtime starts or ends, as they share the signals and the step count.
    changeover: Monitor<History>,
    next_guard_number: AtomicU32,
}

static PROCESS: PerProcess<Process> = PerProcess::new();

pub fn get() -> Option<Arc<Runtime>> {
    PROCESS.get().active.lock().clone()
}

/// Adds `member` to the active runtime, or to a new one.
pub fn join(member: &Arc<Member>, settings: &Settings) -> Result<Arc<Runtime>> {
    loop {
        let history = PROCESS.get().changeover.lock();
        let runtime = get().map_or_else(|| start(settings, history.clone()), Ok)?;
        if runtime.update(|state| state.admit(member, settings)) {
            return Ok(runtime);
        }
        // The job that is being cleaned up says its goodbye, and the new one takes its place.
        runtime.wait(Deadline::Never, |state| {
            !state.has_lifeline() || state.takes_new_guards()
        });
        if runtime.read().members().is_empty() {
            drop(history);
            end(&runtime);
        }
    }
}

fn start(settings: &Settings, history: History) -> Result<Arc<Runtime>> {
    fn divert_steps() {
        STEPS.get().divert();
    }
    STEPS.get().reset();
    signals::begin(&(divert_steps as fn()));
    let runtime = Runtime::start(settings, history).inspect_err(|_| signals::end())?;
    *PROCESS.get().active.lock() = Some(Arc::clone(&runtime));
    Ok(runtime)
}

/// No deadline, no thread, no socket and no signal handler is left.
pub fn end(runtime: &Arc<Runtime>) {
    let process = PROCESS.get();
    let mut history = process.changeover.lock();
    if process
        .active
        .lock()
        .take_if(|active| Arc::ptr_eq(active, runtime))
        .is_none()
    {
        return;
    }
    runtime
        .read()
        .policy()
        .bequeath(&mut history, process.next_guard_number.load(SeqCst));
    let clear_up = runtime.stop();
    signals::end();
    STEPS.get().let_through();
    drop(history);
    clear_up();
}

/// Sets the lifeline up. A job works without one, so trouble is printed and is no error.
pub fn connect(runtime: &Runtime, rank: &Rank, meeting: Meeting, network: &NetworkOptions) {
    let card = open_lifeline(runtime, rank, &meeting, network);
    // A collective rendezvous needs every rank to take part, even with nothing to say.
    let published = match &meeting {
        Meeting::Callbacks(rendezvous) => rendezvous.publish(card.as_deref().unwrap_or("")),
        Meeting::Directory(_) => Ok(()),
    };
    match card.and(Some(published)) {
        Some(Ok(())) => {
            let patience = Deadline::after(runtime.read().policy().limits().join);
            runtime.wait(patience, |state| {
                state.lifeline_outcome().is_some() || state.policy().is_failing()
            });
        }
        Some(Err(why)) => {
            let why = Error::new(
                Status::Unavailable,
                format!("publishing its card failed: {why}"),
            );
            runtime.update(|state| state.work_locally(why));
        }
        None => {}
    }
}

/// Gives the new lifeline's card, if there is a new one.
fn open_lifeline(
    runtime: &Runtime,
    rank: &Rank,
    meeting: &Meeting,
    network: &NetworkOptions,
) -> Option<String> {
    runtime.update(|state| {
        let known = state.policy().rank();
        let is_up = (known.rank, known.world_size) == (rank.rank, rank.world_size)
            && (state.has_lifeline() || rank.world_size == Some(1));
        (state.policy().is_running() && !is_up).then(|| state.leave_lifeline())
    })?;
    runtime.wait(Deadline::Never, |state| !state.has_lifeline());
    let (card, _replaced) = runtime.update(|state| {
        let takes_a_number = state
            .policy()
            .is_running()
            .then_some(rank.world_size > Some(1))?;
        let number = PROCESS
            .get()
            .next_guard_number
            .fetch_add(takes_a_number.into(), SeqCst);
        state.open_lifeline(rank, number, meeting, network)
    })?;
    Some(card)
}
