//! The feed's handle. All memory is allocated when it is made, and freed on a thread of its own, so
//! that ending it never keeps the caller behind a running kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::buffer::Buffer;
use super::context::Context;
use super::driver::Driver;
use super::memory::{Layout, Memory};
use super::ring::Ring;
use super::slot::Slot;
use crate::registry::threads::STOP_TIMEOUT;
use crate::registry::{Kind, Listed, Listing, Stats, Thread};
use crate::{Deadline, Error, Result, Status};

const CANCELLED: Error = Error::fixed(Status::Cancelled, "the feed was cancelled");

/// Options of [`Feed::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FeedOptions {
    /// How many batches can be filled, in flight or held at once.
    pub slots: usize,
    /// The name in the census and in messages.
    pub name: String,
}

impl Default for FeedOptions {
    fn default() -> Self {
        Self {
            slots: 4,
            name: "feed".into(),
        }
    }
}

/// A fixed ring of pinned slots and device buffers on one GPU. Dropping it cancels it.
pub struct Feed {
    ring: Arc<Ring>,
    cleaner: Thread,
    /// Its line of the census at birth, as the listing goes with the memory.
    listed: (Stats, Instant),
}

impl Feed {
    /// Allocates the ring in the primary context of `device`, for batches of up to `slot_bytes`.
    pub fn new(device: i32, slot_bytes: usize, options: FeedOptions) -> Result<Self> {
        let layout = Layout::new(options.slots, slot_bytes)?;
        let mut memory = Memory::empty(Context::retain(Driver::get()?, device)?, layout);
        let allocated = memory.allocate();
        super::exit::watch();
        let buffers = allocated
            .iter()
            .flatten()
            .enumerate()
            .map(|(index, &copied)| Buffer::new(index, copied));
        let ring = Arc::new(Ring::new(options.name.clone(), memory, buffers.collect()));

        let listing = Listing::new(Kind::Feed, &options.name, ring.clone());
        let listed = (listing.stats()?, Instant::now());
        let kept = ring.clone();
        let cleaner = Thread::spawn(&format!("{}-free", listed.0.name), move || {
            kept.free_when_finished();
            // From here on only the thread is listed, and waits for all threads must include it.
            if let Some(this) = crate::registry::current::thread() {
                this.note_told_to_stop();
            }
            drop(listing);
        });
        let cleaner = cleaner.inspect_err(|refusal| {
            ring.end(&Error::failed(refusal.message()));
            ring.free_when_finished();
        })?;
        ring.cleaner.get_or_init(|| cleaner.clone());

        if let Err(error) = allocated {
            ring.end(&Error::failed(error.message()));
            cleaner.join(Deadline::after(STOP_TIMEOUT));
            return Err(error);
        }
        Ok(Self {
            ring,
            cleaner,
            listed,
        })
    }

    fn ring(&self) -> Result<&Arc<Ring>> {
        self.ring.origin.check().map(|()| &self.ring)
    }

    /// Waits for a slot to fill.
    pub fn acquire(&self, timeout: Duration) -> Result<Slot> {
        let (lease, buffer) = self
            .ring()?
            .acquire(Deadline::after(timeout))
            .map_err(|end| self.ring.uncollected.deliver(end))?;
        Ok(Slot::new(lease, buffer))
    }

    /// Waits for the oldest submitted batch, but not for its copy.
    pub fn next(&self, timeout: Duration) -> Result<Batch> {
        let (lease, transfer) = self
            .ring()?
            .next(Deadline::after(timeout))
            .map_err(|end| self.ring.uncollected.deliver(end))?;
        Ok(Batch::new(lease, transfer, true))
    }

    /// How many batches the consumer has taken or used, and not dropped.
    pub fn held(&self) -> Result<usize> {
        Ok(self.ring()?.held())
    }

    /// Ends the stream after the batches that are queued.
    pub fn close(&self) -> Result<()> {
        self.ring()?
            .end(&Error::fixed(Status::Closed, "the feed is closed"));
        Ok(())
    }

    /// Ends the stream with a failure, after the batches that are queued. The first one is kept.
    ///
    /// If the feed was closed or cancelled before, nobody will see this one, and the call says so.
    pub fn fail(&self, failure: Error) -> Result<()> {
        let failure = match failure.status() {
            Status::Failed => failure,
            _ => Error::failed(failure.message()),
        };
        let earlier = self.ring()?.end(&failure);
        if earlier.is_none() {
            self.ring.note_failure(&failure);
        }
        earlier
            .filter(|end| end.status() != Status::Failed)
            .map_or(Ok(()), Err)
    }

    /// Wakes every waiter and drops what is queued. Batches that were taken stay valid.
    pub fn cancel(&self) -> Result<()> {
        self.ring().map(|ring| ring.stop(&CANCELLED))
    }

    /// Waits until the memory is freed: the feed has ended, its slots and batches are gone, and the
    /// GPU has finished with them.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.ring()?;
        match self.cleaner.join(Deadline::after(timeout)) {
            true => Ok(()),
            false => Err(Error::fixed(
                Status::Timeout,
                "the feed's memory is still in use; end the feed, free its slots and batches, and let the GPU finish",
            )),
        }
    }

    /// Its line of the census.
    pub fn stats(&self) -> Result<Stats> {
        let mut stats = self.listed.0.clone();
        stats.age += self.listed.1.elapsed();
        self.ring()?.describe(&mut stats);
        Ok(stats)
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if let Ok(ring) = self.ring() {
            ring.stop(&CANCELLED);
            ring.forget_detail();
            ring.uncollected.print();
        }
    }
}
