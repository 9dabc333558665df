//! Yields only while that is cheap. On a core with other work a yield loses a whole time slice,
//! where a thread that sleeps would be woken at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

/// A yield that takes this long has given a time slice away.
const SLOW_YIELD_US: u64 = 1000;
/// Nobody yields for so many times its length, so that trying again costs little.
const PAUSE_FACTOR: u64 = 30;
const LONGEST_PAUSE_US: u64 = 500_000;

/// Only a hint, so the wall clock will do, which unlike an `Instant` fits in an atomic.
static PAUSED_UNTIL_US: AtomicU64 = AtomicU64::new(0);

fn now_us() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

/// Yields, unless the cores were crowded a moment ago. Returns whether it did.
pub(super) fn offer_core() -> bool {
    let start = now_us();
    let pause_left = PAUSED_UNTIL_US.load(Relaxed).saturating_sub(start);
    if (1..=LONGEST_PAUSE_US).contains(&pause_left) {
        return false;
    }
    std::thread::yield_now();
    let end = now_us();
    let took = end.saturating_sub(start);
    if took > SLOW_YIELD_US {
        let pause = took.saturating_mul(PAUSE_FACTOR).min(LONGEST_PAUSE_US);
        PAUSED_UNTIL_US.store(end + pause, Relaxed);
    }
    true
}
