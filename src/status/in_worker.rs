//! Answers for a rank's worker process, on one thread that sleeps until the rank asks, or
//! until the worker crashes.
//!
//! It blocks signals, holds up no exit, and leaves a forked child nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::deaths::Scribe;
use super::deaths::worker_words::Call;
use super::listener::Listener;
use super::protocol::{Reply, Request};
use super::{address, observe};
use crate::inspect::{self, Native, Stack};
use crate::lifeline::RankSet;
use crate::os::fork::PerProcess;
use crate::os::poll::{Poll, Waker};
use crate::os::signals::{self, fatal};
use crate::os::{bare_thread, wakeup};
use crate::{Error, Result, Status};

/// A rank may have dozens of workers.
const MOST_THREADS: usize = 64;

/// The main thread's stack is given from below its outermost call of the function `entry`. A
/// crash waits up to `last_words` to tell the rank of itself.
pub fn answer(entry: String, last_words: Duration) -> Result<()> {
    static ANSWERS: PerProcess<AtomicBool> = PerProcess::new();
    if ANSWERS.get().swap(true, Relaxed) {
        signals::watch_crashes();
        return Ok(());
    }
    // Bound here, so that the worker's own code never meets a descriptor that is being moved.
    let listener = address::for_worker().and_then(|it| Listener::at(&it));
    let started = listener
        .map_err(|why| why.to_string())
        .and_then(|listener| {
            let waker = Waker::new()
                .ok()
                .filter(|_| !last_words.is_zero())
                .map(Arc::new);
            let served = waker.clone();
            let thread =
                bare_thread::spawn(observe::THREAD, move || serve(listener, served, &entry));
            if thread.is_some() && waker.is_some() {
                wakeup::install(waker);
                signals::take_last_words_of_crashes(last_words);
                signals::prepare_thread();
            }
            thread.map(drop).ok_or("no thread can be started".into())
        });
    started.map_err(|why| {
        ANSWERS.get().store(false, Relaxed);
        let cure = "raise the limits on files and processes (ulimit -n, -u)";
        Error::new(Status::Exhausted, format!("cannot listen: {why}; {cure}"))
    })
}

/// Until the program closes its socket.
fn serve(mut listener: Listener, mut waker: Option<Arc<Waker>>, entry: &str) {
    let (mut poll, mut scribe, mut call) = (Poll::default(), Scribe::default(), Call::default());
    while listener.is_open() {
        poll.clear();
        // A guard that the worker enters puts its own waker in this one's place, and takes over.
        waker = waker.filter(|it| it.reset());
        let mut deadline = listener.watch(&mut poll);
        if let Some(waker) = waker.as_ref().filter(|it| Arc::strong_count(it) > 1) {
            if scribe.advance(|words| call.tell(words)).is_some() {
                fatal::release();
            }
            poll.watch(waker.fd(), false);
            deadline = deadline.min(scribe.wake_at());
        }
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
