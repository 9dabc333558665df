//! A bar's count. Any thread may add to it and none of it is lost, yet the thread that made the bar
//! pays for no locked instruction.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::os::thread_id;

/// Relaxed throughout: these values publish nothing but themselves.
pub(super) struct Counter {
    /// Names the bar, and is larger for a younger one.
    pub(super) id: u64,
    owner: usize,
    /// Written by the owner alone, so a load and a store do for an add.
    by_owner: AtomicU64,
    by_others: AtomicU64,
    /// Set while the screen has no timer running for this bar, and must be told of an update.
    wants_news: AtomicBool,
}

impl Counter {
    pub(super) fn new(initial: u64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            owner: thread_id::current(),
            by_owner: AtomicU64::new(0),
            by_others: AtomicU64::new(initial),
            wants_news: AtomicBool::new(false),
        }
    }

    /// Adds, and returns whether the screen must be told.
    #[inline(always)]
    pub(super) fn add(&self, count: u64) -> bool {
        if thread_id::current() == self.owner {
            let sum = self.by_owner.load(Relaxed).wrapping_add(count);
            self.by_owner.store(sum, Relaxed);
        } else {
            self.by_others.fetch_add(count, Relaxed);
        }
        self.wants_news.load(Relaxed)
    }

    pub(super) fn get(&self) -> u64 {
        (self.by_owner.load(Relaxed)).wrapping_add(self.by_others.load(Relaxed))
    }

    pub(super) fn set(&self, count: u64) {
        let rest = count.wrapping_sub(self.by_owner.load(Relaxed));
        self.by_others.store(rest, Relaxed);
    }

    pub(super) fn want_news(&self, wanted: bool) {
        self.wants_news.store(wanted, Relaxed);
    }
}
