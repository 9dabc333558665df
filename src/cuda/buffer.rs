//! One slot's trip round the ring, and the three waits that keep its bytes right:
//!
//! 1. the consumer's streams wait for the copy, on the GPU;
//! 2. the next copy waits for the consumer's streams, on the GPU;
//! 3. the next worker waits for the copy, on the host, so it fills while the consumer still reads.

use super::context::{CudaEvent, Stream};
use super::memory::Memory;
use crate::Result;

/// The right to one pinned slot and its device buffer. It is moved, never shared.
pub(super) struct Buffer {
    pub(super) index: usize,
    copied: CudaEvent,
    /// The streams that the last batch was used on.
    readers: Vec<Stream>,
    /// One for each reader, and spare ones from earlier batches.
    released: Vec<CudaEvent>,
}

/// A buffer whose copy has been started.
pub(super) struct Transfer {
    pub(super) buffer: Buffer,
    pub(super) bytes: usize,
    pub(super) tag: u64,
}

impl Buffer {
    pub(super) fn new(index: usize, copied: CudaEvent) -> Self {
        Self {
            index,
            copied,
            readers: Vec::new(),
            released: Vec::new(),
        }
    }

    /// Whether the last copy has finished reading the pinned slot.
    pub(super) fn is_writable(&self, memory: &Memory) -> Result<bool> {
        memory.context.enter()?.is_done(self.copied)
    }

    pub(super) fn start_copy(&mut self, memory: &Memory, bytes: usize) -> Result<()> {
        let current = memory.context.enter()?;
        // Queued only now: at release it would hold up the copies of all other slots.
        for &released in &self.released[..self.readers.len()] {
            current.order(memory.stream(), released)?;
        }
        self.readers.clear();
        memory.start_copy(&current, self.index, bytes)?;
        current.record(self.copied, memory.stream())
    }

    pub(super) fn add_reader(&mut self, memory: &Memory, stream: Stream) -> Result<()> {
        if self.readers.contains(&stream) {
            return Ok(());
        }
        let current = memory.context.enter()?;
        if self.released.len() == self.readers.len() {
            self.released.push(memory.new_event(&current)?);
        }
        // A trial of what the release will do, so that a wrong stream is refused while that is harmless.
        current.record_outside_capture(self.released[self.readers.len()], stream)?;
        current.order(stream, self.copied)?;
        self.readers.push(stream);
        Ok(())
    }

    /// Marks the point on each reader's stream after which the device buffer may be overwritten.
    pub(super) fn release(&self, memory: &Memory) -> Result<()> {
        if self.readers.is_empty() {
            return Ok(());
        }
        let current = memory.context.enter()?;
        let marks = self.readers.iter().zip(&self.released);
        // Not short-circuited: freeing the memory waits for each mark that could be made.
        let results: Vec<_> = marks
            .map(|(&stream, &event)| current.record_outside_capture(event, stream))
            .collect();
        results.into_iter().collect()
    }
}
