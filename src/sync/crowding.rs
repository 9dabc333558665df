//! Yields only while that is cheap. On a core with other work a yield loses a whole time slice,
//! where a thread that sleeps would be woken at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::os::fork::PerProcess;

/// A yield that takes this long has given a time slice away.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Nobody yields for so many times its length, so that trying again costs little.
const PAUSE_FACTOR: u32 = 30;
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

struct Crowding {
    since: Instant,
    /// In microseconds after `since`. Only a hint.
    paused_until: AtomicU64,
}

impl Default for Crowding {
    fn default() -> Self {
        Self {
            since: Instant::now(),
            paused_until: AtomicU64::new(0),
        }
    }
}

/// Yields, unless the cores were crowded a moment before `now`. Returns whether it did.
pub(super) fn offer_core(now: Instant) -> bool {
    static CROWDING: PerProcess<Crowding> = PerProcess::new();
    let crowding = CROWDING.get();
    let microseconds = |at: Instant| (at - crowding.since).as_micros() as u64;
    if microseconds(now) < crowding.paused_until.load(Relaxed) {
        return false;
    }
    std::thread::yield_now();
    let took = now.elapsed();
    if took > SLOW_YIELD {
        let end = now + took + (took * PAUSE_FACTOR).min(LONGEST_PAUSE);
        crowding.paused_until.store(microseconds(end), Relaxed);
    }
    true
}
