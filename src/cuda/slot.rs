//! A pinned slot in a worker's hands. It is sent or discarded at most once, and its memory stays
//! mapped until the last handle is dropped.

use std::sync::Arc;

use super::batch::Batch;
use super::buffer::{Buffer, Transfer};
use super::ring::Lease;
use crate::sync::{Mutex, lock};
use crate::{Error, Result, Status};

/// Pinned memory for one batch. Dropping the last clone discards it, unless it has been sent.
#[derive(Clone)]
pub struct Slot(Arc<Inner>);

struct Inner {
    lease: Lease,
    index: usize,
    buffer: Mutex<Option<Buffer>>,
}

impl Slot {
    pub(super) fn new(lease: Lease, buffer: Buffer) -> Self {
        Self(Arc::new(Inner {
            lease,
            index: buffer.index,
            buffer: Mutex::new(Some(buffer)),
        }))
    }

    /// The memory. It may be read and written until the slot is sent or discarded.
    pub fn data(&self) -> Result<*mut [u8]> {
        let lease = &self.0.lease;
        lease.origin.check()?;
        Ok(std::ptr::slice_from_raw_parts_mut(
            lease.memory.host(self.0.index),
            lease.memory.layout.slot_bytes,
        ))
    }

    /// Starts copying the first `bytes`, and gives the batch to the caller.
    pub fn send(&self, bytes: usize, tag: u64) -> Result<Batch> {
        let transfer = self.start_copy(bytes, tag)?;
        Ok(Batch::new(self.0.lease.clone(), transfer, false))
    }

    /// Starts copying the first `bytes`, and queues the batch for [`Feed::next`](super::Feed::next).
    pub fn submit(&self, bytes: usize, tag: u64) -> Result<()> {
        let transfer = self.start_copy(bytes, tag)?;
        let lease = &self.0.lease;
        lease
            .enqueue(transfer)
            .map_err(|end| lease.uncollected.deliver(end))
    }

    /// Gives the slot back unsent. It does nothing to one that has gone already.
    pub fn discard(&self) {
        self.0.discard();
    }

    fn start_copy(&self, bytes: usize, tag: u64) -> Result<Transfer> {
        let lease = &self.0.lease;
        lease.origin.check()?;
        let capacity = lease.memory.layout.slot_bytes;
        if bytes > capacity {
            return Err(Error::invalid(format!(
                "a batch of {bytes} bytes does not fit a slot of {capacity} (CUDA_ERROR_INVALID_VALUE); make the feed with a larger slot_bytes"
            )));
        }
        let mut buffer = self.0.take().ok_or(Error::fixed(
            Status::Invalid,
            "this slot has been sent or discarded already; acquire another",
        ))?;
        // After an error the feed has ended, so the buffer is not missed.
        (lease.start_copy(&mut buffer, bytes)).map_err(|end| lease.uncollected.deliver(end))?;
        Ok(Transfer { buffer, bytes, tag })
    }
}

impl Inner {
    fn take(&self) -> Option<Buffer> {
        lock(&self.buffer).take()
    }

    fn discard(&self) {
        if !self.lease.origin.is_inherited()
            && let Some(buffer) = self.take()
        {
            self.lease.put_back(buffer);
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.discard();
    }
}
