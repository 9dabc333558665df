//! All that a feed has from the driver: one pinned block, one device block, a stream and events.
//! It is made once, and freed only when no copy and no consumer's kernel can still touch it.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUdeviceptr};

use super::context::{Context, CudaEvent, Current, Stream};
use crate::sync::{Mutex, lock};
use crate::{Error, Result, Status};

/// Slots start on page boundaries, which suits any element type and `O_DIRECT` reads.
const ALIGNMENT: usize = 4096;

/// How the blocks are cut into slots.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) slots: usize,
    pub(super) slot_bytes: usize,
    stride: usize,
}

impl Layout {
    const MOST_SLOTS: usize = 4096;
    const MOST_BYTES: usize = isize::MAX.unsigned_abs() - ALIGNMENT;

    pub(super) fn new(slots: usize, slot_bytes: usize) -> Result<Self> {
        if !(1..=Self::MOST_SLOTS).contains(&slots) {
            return Err(Error::invalid(format!(
                "slots is {slots}; pass 1 to {}",
                Self::MOST_SLOTS
            )));
        }
        let fits = |stride: &usize| *stride > 0 && *stride <= Self::MOST_BYTES / slots;
        match slot_bytes.checked_next_multiple_of(ALIGNMENT).filter(fits) {
            Some(stride) => Ok(Self {
                slots,
                slot_bytes,
                stride,
            }),
            None => Err(Error::invalid(format!(
                "slot_bytes is {slot_bytes}; pass the size of the largest batch"
            ))),
        }
    }

    fn device_bytes(self) -> usize {
        self.slots * self.stride
    }

    /// With room to align the first slot, as the driver does not promise to start on a page.
    fn pinned_bytes(self) -> usize {
        self.device_bytes() + ALIGNMENT
    }
}

pub(super) struct Memory {
    pub(super) context: Context,
    pub(super) layout: Layout,
    stream: Option<Stream>,
    events: Mutex<Vec<CudaEvent>>,
    host: *mut u8,
    device: CUdeviceptr,
}

// SAFETY: `host` is only an address here. Each part of it has one writer: its buffer's holder.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub(super) fn empty(context: Context, layout: Layout) -> Self {
        Self {
            context,
            layout,
            stream: None,
            events: Mutex::default(),
            host: null_mut(),
            device: 0,
        }
    }

    /// Gives an event for each slot. After a failure, [`Memory::free`] frees what there is.
    pub(super) fn allocate(&mut self) -> Result<Vec<CudaEvent>> {
        let current = self.context.enter()?;
        let (driver, bytes) = (current.driver, self.layout.device_bytes());
        self.stream = Some(current.new_stream()?);
        let events = (0..self.layout.slots)
            .map(|_| self.new_event(&current))
            .collect::<Result<_>>()?;

        let mut device = 0;
        // SAFETY: a valid out pointer.
        let code = unsafe { (driver.cuMemAlloc_v2)(&mut device, bytes) };
        driver.check(
            &format!("allocating {bytes} bytes on the GPU; use fewer or smaller slots"),
            code,
        )?;
        self.device = device;

        let (mut host, bytes) = (null_mut(), self.layout.pinned_bytes());
        // SAFETY: a valid out pointer. Not write-combined, so that workers can read what they wrote.
        let code = unsafe { (driver.cuMemHostAlloc)(&mut host, bytes, CU_MEMHOSTALLOC_PORTABLE) };
        driver.check(
            &format!(
                "pinning {bytes} bytes; use fewer or smaller slots, or raise the memory limit"
            ),
            code,
        )?;
        self.host = host.cast();
        Ok(events)
    }

    /// An event that lives until the memory is freed, and that the freeing waits for.
    pub(super) fn new_event(&self, current: &Current) -> Result<CudaEvent> {
        let event = current.new_event()?;
        lock(&self.events).push(event);
        Ok(event)
    }

    /// The pinned bytes and the device bytes that were allocated.
    pub(super) fn bytes(&self) -> (u64, u64) {
        let block = |exists, bytes: usize| if exists { bytes as u64 } else { 0 };
        (
            block(!self.host.is_null(), self.layout.pinned_bytes()),
            block(self.device != 0, self.layout.device_bytes()),
        )
    }

    pub(super) fn stream(&self) -> Stream {
        self.stream
            .expect("buffers exist only after allocate has succeeded")
    }

    pub(super) fn host(&self, slot: usize) -> *mut u8 {
        self.host
            .map_addr(|start| start.next_multiple_of(ALIGNMENT) + slot * self.layout.stride)
    }

    pub(super) fn device(&self, slot: usize) -> CUdeviceptr {
        self.device + (slot * self.layout.stride) as CUdeviceptr
    }

    pub(super) fn start_copy(&self, current: &Current, slot: usize, bytes: usize) -> Result<()> {
        assert!(slot < self.layout.slots && bytes <= self.layout.slot_bytes);
        if bytes == 0 {
            return Ok(());
        }
        let (to, from) = (self.device(slot), self.host(slot).cast_const().cast());
        // SAFETY: both ranges lie inside the blocks, which are not freed before the stream is idle.
        let code =
            unsafe { (current.driver.cuMemcpyHtoDAsync_v2)(to, from, bytes, self.stream().0) };
        current.driver.check("copying a batch to the GPU", code)
    }

    /// Waits for the GPU for as long as it takes, and frees everything. Gives the first error that
    /// left something allocated. At exit that is no error.
    ///
    /// # Safety
    /// Nothing uses this memory, its events or its context from now on.
    pub(super) unsafe fn free(&self) -> Result<()> {
        let events = std::mem::take(&mut *lock(&self.events));
        let started = Instant::now();
        // An error is the exit, or a broken context in which nothing runs any more.
        while let Ok(false) = self.is_idle(&events) {
            std::thread::sleep(pause_after(started.elapsed()));
        }
        // SAFETY: the caller's promise, and the GPU has finished with it.
        match unsafe { self.destroy(&events).and(self.context.release()) } {
            Err(error) if error.status() != Status::Cancelled => Err(error),
            _ => Ok(()),
        }
    }

    fn is_idle(&self, events: &[CudaEvent]) -> Result<bool> {
        let current = self.context.enter()?;
        for &event in events {
            if !current.is_done(event)? {
                return Ok(false);
            }
        }
        // A copy whose event could not be recorded shows only here.
        self.stream
            .map_or(Ok(true), |stream| current.is_idle(stream))
    }

    /// Tries every step, whatever the earlier ones gave.
    ///
    /// The pinned block goes first. Its free waits for every running kernel, and so also for a
    /// reader whose stream was capturing, and could not be marked, when it let go of its batch.
    unsafe fn destroy(&self, events: &[CudaEvent]) -> Result<()> {
        let current = self.context.enter()?;
        let driver = current.driver;
        let mut codes = Vec::new();
        // SAFETY: each came from the driver, and this is its last use.
        unsafe {
            codes.extend((!self.host.is_null()).then(|| (driver.cuMemFreeHost)(self.host.cast())));
            codes.extend((self.device != 0).then(|| (driver.cuMemFree_v2)(self.device)));
            codes.extend(
                events
                    .iter()
                    .map(|event| (driver.cuEventDestroy_v2)(event.0)),
            );
            codes.extend(
                self.stream
                    .map(|stream| (driver.cuStreamDestroy_v2)(stream.0)),
            );
        }
        codes
            .into_iter()
            .try_for_each(|code| driver.check("freeing a feed's memory", code))
    }
}

/// How long to sleep before asking the GPU again. Its own waits can be neither cancelled nor timed.
pub(super) fn pause_after(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_micros(50), Duration::from_millis(5))
}
