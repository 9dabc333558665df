//! Borrows signals from the program: to note a request to stop, to hold one back for a while, to
//! see that the program has been told to end, and to take its last words.
//!
//! The program's own handler still runs, and is put back when the signal is no longer needed. A
//! forked child gets the program's behaviour. Calls that change a role must not race each other.

mod chain;
mod child;
pub mod fatal;
mod names;
mod record;

use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

pub use libc::{SIGABRT, SIGINT, SIGTERM};
pub use names::{can_request_stop, name, number};
use once_cell::race::OnceRef;
pub use record::{Record, Source};

use super::signal_stack::SignalStack;
use super::{imports, loader, wakeup};
use chain::Disposition;

/// What launchers and schedulers send to have a program save and end.
const WATCHED: [i32; 5] = [SIGINT, SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2];

/// A set of signals that a handler may use. Signal N is bit N-1.
struct Set(AtomicU64);

impl Set {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    fn has(&self, signal: i32) -> bool {
        self.0.load(SeqCst) & bit(signal) != 0
    }

    /// Gives whether it was there before.
    fn put(&self, signal: i32, is_in: bool) -> bool {
        let before = match is_in {
            true => self.0.fetch_or(bit(signal), SeqCst),
            false => self.0.fetch_and(!bit(signal), SeqCst),
        };
        before & bit(signal) != 0
    }

    /// Empties it, and gives its lowest signal.
    fn take(&self) -> Option<i32> {
        let bits = self.0.swap(0, SeqCst);
        (bits != 0).then(|| bits.trailing_zeros() as i32 + 1)
    }
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

static STOPS: Set = Set::new();
static HELD: Set = Set::new();
static WAITING: Set = Set::new();
static STOP_REQUESTS: Set = Set::new();
static HANDLED: Set = Set::new();
/// The process that has borrowed them, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
static ON_STOP: OnceRef<'static, fn()> = OnceRef::new();

/// Has each signal that comes from now on wake the guard's thread. A stop signal also calls
/// `on_stop`, which must be async-signal-safe and the same each time.
pub fn begin(on_stop: &'static fn()) {
    let _ = ON_STOP.set(on_stop);
    chain::set_filter(&(filter as chain::Filter));
    // A forked child still has its parent's roles and waiting signals.
    WAITING.take();
    end();
    OWNER.store(std::process::id(), SeqCst);
    watch();
}

/// Gives every signal back, and delivers those that were held.
pub fn end() {
    fatal::set(Duration::ZERO, false);
    watch_crashes();
    OWNER.store(0, SeqCst);
    let borrowed = STOPS.0.swap(0, SeqCst) | HELD.0.swap(0, SeqCst);
    (1..=64)
        .filter(|&signal| borrowed & bit(signal) != 0 || WATCHED.contains(&signal))
        .for_each(|signal| set_held(signal, false));
    STOP_REQUESTS.take();
    HANDLED.take();
}

/// Covers the handlers that the program has installed since the last call. One that it has put
/// over a stop signal's replaces that.
pub fn watch() {
    let signals = WATCHED.into_iter();
    signals
        .filter(|&signal| !STOPS.has(signal))
        .for_each(arrange);
    watch_crashes();
}

/// Has a signal that may end this rank wait this long for its last words. Zero is for none.
pub fn take_last_words(patience: Duration, names_senders: bool) {
    fatal::set(patience, names_senders);
    watch();
}

/// The same in a rank's worker, whose rank ends it with SIGTERM as a matter of course.
pub fn take_last_words_of_crashes(patience: Duration) {
    fatal::set(patience, false);
    watch_crashes();
}

/// Lets the calling thread say its last words even if its stack overflows.
pub fn prepare_thread() {
    if fatal::takes(libc::SIGSEGV) {
        SignalStack::install_for_good();
    }
}

/// As [`watch`], for the signals of a crash alone.
pub fn watch_crashes() {
    for signal in fatal::CRASHES.into_iter().filter(|_| !fatal::is_dying()) {
        chain::arrange(signal, |theirs| {
            theirs != Disposition::Ignored && fatal::takes(signal)
        });
    }
}

/// `signals` has bit N-1 for signal N.
pub fn set_stops(signals: u64) {
    let concerned = STOPS.0.swap(signals, SeqCst) | signals;
    (1..=64)
        .filter(|&signal| concerned & bit(signal) != 0)
        .for_each(arrange);
}

/// In a child of process `rank`: ignores these signals when they come from elsewhere, and unblocks
/// them on this thread. Its forked children do the same.
pub fn ignore_unless_from(rank: i32, signals: u64) {
    child::set(rank, signals);
    for signal in (1..=64).filter(|&signal| signals & bit(signal) != 0) {
        chain::arrange(signal, |_| true);
        child::unblock(signal);
    }
}

pub fn stops() -> u64 {
    STOPS.0.load(SeqCst)
}

/// Holds the signal back, or delivers the one that came meanwhile. A second SIGINT gets through.
pub fn set_held(signal: i32, is_held: bool) {
    HELD.put(signal, is_held);
    arrange(signal);
    if !is_held {
        deliver_if_waiting(signal);
    }
}

pub fn is_waiting(signal: i32) -> bool {
    WAITING.has(signal)
}

/// A stop signal that has come since the last call.
pub fn take_stop_request() -> Option<i32> {
    STOP_REQUESTS.take()
}

pub fn has_stop_request() -> bool {
    STOP_REQUESTS.0.load(SeqCst) != 0
}

/// A watched signal that has come since the last call, and that the program has a handler for.
pub fn take_handled() -> Option<i32> {
    HANDLED.take()
}

static ENGINES_HANDLER: AtomicUsize = AtomicUsize::new(0);

/// Notes SIGUSR1's handler as the engine's, if it lies in the library that defines `symbol`.
pub fn find_engines_handler(symbol: &CStr) {
    let handler = chain::handler(libc::SIGUSR1);
    if imports::find(symbol).is_some_and(|it| loader::share_a_library(it, handler)) {
        ENGINES_HANDLER.store(handler, SeqCst);
    }
}

pub fn is_for_engine(signal: i32) -> bool {
    let engines = ENGINES_HANDLER.load(SeqCst);
    engines != 0 && chain::handler(signal) == engines
}

fn arrange(signal: i32) {
    if fatal::is_dying() {
        return;
    }
    let is_watched = WATCHED.contains(&signal) && OWNER.load(SeqCst) != 0;
    chain::arrange(signal, |theirs| match theirs {
        _ if STOPS.has(signal) || child::is_listed(signal) => true,
        Disposition::Default => HELD.has(signal) || fatal::takes(signal),
        // There is nothing to hold, and a program that it starts must ignore the signal too.
        Disposition::Ignored => false,
        Disposition::Handled => HELD.has(signal) || is_watched,
    });
}

fn deliver_if_waiting(signal: i32) {
    if WAITING.put(signal, false) {
        // SAFETY: it signals this process alone.
        unsafe { libc::kill(std::process::id() as i32, signal) };
    }
}

fn filter(signal: i32, has_handler: bool) -> bool {
    if OWNER.load(SeqCst) != std::process::id() {
        return true;
    }
    // Another handler that calls `exit` in the middle of this would wait for `wake` to return.
    let _blocked = super::thread::BlockedSignals::asynchronous();
    let stops = STOPS.has(signal);
    if stops {
        STOP_REQUESTS.put(signal, true);
        ON_STOP.get().inspect(|on_stop| on_stop());
    }
    if has_handler && WATCHED.contains(&signal) {
        HANDLED.put(signal, true);
    }
    let mut passes = has_handler || !stops;
    if passes && HELD.has(signal) {
        let is_second = WAITING.put(signal, true);
        passes = is_second && signal == SIGINT && WAITING.put(signal, false);
        if !HELD.has(signal) {
            deliver_if_waiting(signal);
        }
    }
    wakeup::wake();
    passes
}
