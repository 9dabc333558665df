//! A batch on its way to the GPU, or there. Its address is given only together with the ordering,
//! and its slot goes back when the last handle is dropped, on whichever thread.

use std::sync::{Arc, PoisonError};

use super::buffer::{Buffer, Transfer};
use super::context::Stream;
use super::ring::Lease;
use crate::sync::{Mutex, lock};
use crate::{Result, Status};

/// A batch in device memory. It stays valid until the last clone is dropped, whatever the feed does.
#[derive(Clone)]
pub struct Batch(Arc<Inner>);

struct Inner {
    lease: Lease,
    bytes: usize,
    tag: u64,
    address: u64,
    usage: Mutex<Usage>,
}

struct Usage {
    /// Taken only by the drop.
    buffer: Option<Buffer>,
    /// Whether the ring counts this batch among those that the consumer holds.
    is_held: bool,
}

impl Batch {
    pub(super) fn new(lease: Lease, transfer: Transfer, is_held: bool) -> Self {
        let Transfer { buffer, bytes, tag } = transfer;
        let address = lease.memory.device(buffer.index);
        let usage = Mutex::new(Usage {
            buffer: Some(buffer),
            is_held,
        });
        Self(Arc::new(Inner {
            lease,
            bytes,
            tag,
            address,
            usage,
        }))
    }

    /// The batch's size.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// The number that came with the batch.
    pub fn tag(&self) -> u64 {
        self.0.tag
    }

    /// The device address, for work that is put on `stream` between now and the last clone's drop.
    /// The stream waits for the copy; the caller does not.
    pub fn address(&self, stream: Stream) -> Result<u64> {
        let lease = &self.0.lease;
        lease.origin.check()?;
        let mut usage = lock(&self.0.usage);
        let buffer = usage.buffer.as_mut().expect("a live batch has its buffer");
        match buffer.add_reader(&lease.memory, stream) {
            Err(error) if error.status() == Status::Invalid => return Err(error),
            result => lease.or_break(result)?,
        }
        if !std::mem::replace(&mut usage.is_held, true) {
            lease.count_held();
        }
        Ok(self.0.address)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let usage = self.usage.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !self.lease.origin.is_inherited()
            && let Some(buffer) = usage.buffer.take()
        {
            // A failure ends the feed before the buffer is back, so it is never reused unmarked.
            self.lease
                .note_if_broken(buffer.release(&self.lease.memory));
            self.lease.recycle(buffer, usage.is_held);
        }
    }
}
