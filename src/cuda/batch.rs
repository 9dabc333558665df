//! A batch on its way to the GPU, or there. Its address is given only together with the ordering,
//! and its slot goes back when the last handle is dropped, on whichever thread.

use std::sync::{Arc, PoisonError};

use super::context::Stream;
use super::lane::Lane;
use super::ring::Lease;
use crate::sync::{Mutex, lock};
use crate::{Result, Status};

/// A lane whose copy has been started.
pub(super) struct Cargo {
    pub(super) lane: Lane,
    pub(super) bytes: usize,
    pub(super) tag: u64,
}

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
    lane: Option<Lane>,
    /// Whether the ring counts this batch among those that the consumer holds.
    is_held: bool,
}

impl Batch {
    pub(super) fn new(lease: Lease, cargo: Cargo, is_held: bool) -> Self {
        let Cargo { lane, bytes, tag } = cargo;
        let address = lease.memory.device(lane.index);
        let usage = Mutex::new(Usage {
            lane: Some(lane),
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
        let lane = usage.lane.as_mut().expect("a live batch has its lane");
        match lane.add_reader(&lease.memory, stream) {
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
            && let Some(lane) = usage.lane.take()
        {
            // A failure ends the feed before the lane is back, so it is never reused without its marks.
            let _ = self.lease.or_break(lane.release(&self.lease.memory));
            self.lease.recycle(lane, usage.is_held);
        }
    }
}
