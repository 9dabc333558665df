//! The step count, and one bit that diverts `step` from its fast path.
//!
//! They share a word, so whoever sets the bit learns the exact count, and no later step slips by.

#[cfg(not(loom))]
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

#[cfg(loom)]
use loom::sync::atomic::AtomicU64;

use crate::os::fork::PerProcess;

/// It is process-wide, so that `step` needs no lock to find it.
pub static STEPS: PerProcess<Steps> = PerProcess::new();

const DIVERTED: u64 = 1;
const ONE_STEP: u64 = 2;

#[derive(Default)]
pub struct Steps(AtomicU64);

impl Steps {
    /// Counts a step, unless steps are diverted.
    #[inline]
    pub fn try_step(&self) -> bool {
        self.0
            .fetch_update(SeqCst, SeqCst, |word| {
                (word & DIVERTED == 0).then(|| word.wrapping_add(ONE_STEP))
            })
            .is_ok()
    }

    /// Counts a step that was diverted, and gives the new count.
    pub fn step(&self) -> u64 {
        self.0.fetch_add(ONE_STEP, SeqCst) / ONE_STEP + 1
    }

    /// Diverts every later step, and gives the count.
    pub fn divert(&self) -> u64 {
        self.0.fetch_or(DIVERTED, SeqCst) / ONE_STEP
    }

    pub fn let_through(&self) {
        self.0.fetch_and(!DIVERTED, SeqCst);
    }

    pub fn count(&self) -> u64 {
        self.0.load(SeqCst) / ONE_STEP
    }

    pub fn reset(&self) {
        self.0.store(0, SeqCst);
    }
}
