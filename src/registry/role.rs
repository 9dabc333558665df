//! What a listed thread notes of itself for onlookers, in plain stores to memory of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::os::process;

/// Only hints. Nothing depends on their order, so loom need not know them.
#[derive(Default)]
pub(crate) struct Role {
    kernel_id: AtomicU32,
    work: AtomicUsize,
    pool: AtomicUsize,
}

impl Role {
    pub(super) fn begin(&self) {
        self.kernel_id.store(process::thread_id() as u32, Relaxed);
    }

    pub(super) fn note_pool(&self, address: usize) {
        self.pool.store(address, Relaxed);
    }

    pub(super) fn note_work<T: ?Sized>(&self, work: Option<&Arc<T>>) {
        let address = work.map_or(0, |it| Arc::as_ptr(it).addr());
        self.work.store(address, Relaxed);
    }

    /// The thread's id, and the addresses of its innermost work and of its pool.
    pub(super) fn read(&self) -> (u32, [usize; 2]) {
        let addresses = [self.work.load(Relaxed), self.pool.load(Relaxed)];
        (self.kernel_id.load(Relaxed), addresses)
    }
}
