//! Answers for a rank's worker process, on one thread that sleeps until the rank asks.
//!
//! It blocks signals, holds up no exit, and leaves a forked child nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::listener::Listener;
use super::protocol::{Reply, Request};
use super::{address, observe};
use crate::inspect::{self, Native, Stack};
use crate::lifeline::RankSet;
use crate::os::bare_thread;
use crate::os::fork::PerProcess;
use crate::os::poll::Poll;
use crate::{Error, Result, Status};

/// A rank may have dozens of workers.
const MOST_THREADS: usize = 64;

/// The main thread's stack is given from below its outermost call of the function `entry`.
pub fn answer(entry: String) -> Result<()> {
    static ANSWERS: PerProcess<AtomicBool> = PerProcess::new();
    if ANSWERS.get().swap(true, Relaxed) {
        return Ok(());
    }
    // Bound here, so that the worker's own code never meets a descriptor that is being moved.
    let listener = address::for_worker().and_then(|it| Listener::at(&it));
    let started = listener
        .map_err(|why| why.to_string())
        .and_then(|listener| {
            let thread = bare_thread::spawn(observe::THREAD, move || serve(listener, &entry));
            thread.map(drop).ok_or("no thread can be started".into())
        });
    started.map_err(|why| {
        ANSWERS.get().store(false, Relaxed);
        let cure = "raise the limits on files and processes (ulimit -n, -u)";
        Error::new(Status::Exhausted, format!("cannot listen: {why}; {cure}"))
    })
}

/// Until the program closes its socket.
fn serve(mut listener: Listener, entry: &str) {
    let mut poll = Poll::default();
    while listener.is_open() {
        poll.clear();
        let deadline = listener.watch(&mut poll);
        poll.wait(deadline);
        let (all, sleeping): (Vec<_>, _) =
            (listener.advance(&poll).into_iter()).partition(|it| it.1 == Request::Native);
        for (asking, native) in [(all, Native::All), (sleeping, Native::Sleeping)] {
            let clients: Vec<_> = asking.into_iter().map(|it| it.0).collect();
            if !clients.is_empty() {
                listener.reply(&clients, &look(native, entry));
            }
        }
    }
}

/// The reply's one item is the snapshot, as only the rank knows this worker's name.
fn look(native: Native, entry: &str) -> Reply {
    let mut snapshot = inspect::snapshot(&inspect::Options {
        max_threads: MOST_THREADS,
        ..observe::options(native)
    });
    for main in snapshot.threads.iter_mut().filter(|it| it.is_main) {
        start_below(entry, &mut main.stack);
    }
    let bytes = postcard::to_stdvec(&snapshot).unwrap_or_default();
    Reply {
        items: vec![(bytes, RankSet::default())],
        roster: None,
    }
}

/// A forked worker still has the frames in which its rank was.
fn start_below(entry: &str, stack: &mut Stack) {
    if let Some(at) = stack.frames.iter().position(|it| it.function == entry) {
        stack.frames.drain(..=at);
        stack.lacks_outer_frames = false;
        stack.cut = stack.cut.and_then(|mut cut| {
            cut.at = cut.at.checked_sub(at as u32 + 1)?;
            Some(cut)
        });
    }
}
