//! The CUDA feed, its slots and its batches.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

use super::boundary::{call, call_or};
use super::census::unhang_stats;
use super::last_error;
use super::pointers::{self, SizedStruct, handle, into_handle, new_handle};
use super::status::unhang_status;
use crate::Error;
use crate::cuda::{self, Batch, Feed, FeedOptions, Slot, Stream};

/// A fixed ring of pinned host slots and device buffers on one GPU.
///
/// An error from the driver carries the driver's name for it, and ends the feed: every later
/// acquire, send and next gives that error.
pub struct unhang_feed(Feed);

/// Pinned host memory for a worker to fill with one batch.
pub struct unhang_feed_slot(Slot);

/// A batch on the GPU, or on its way there. It stays valid until it is freed, even if its feed is
/// cancelled or freed first.
pub struct unhang_feed_batch(Batch);

/// Options of `unhang_feed_new`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_feed_options {
    /// The struct's sizeof.
    pub size: usize,
    /// How many batches can be filled, in flight or held at once: 1 to 4096. The default is 4.
    pub slots: usize,
    /// The name in the census and in messages.
    pub name: *const c_char,
}

// SAFETY: it is repr(C), starts with its size, has no padding, and zeros are valid.
unsafe impl SizedStruct for unhang_feed_options {}

/// Counts the GPUs that this process sees. This starts the driver, but makes no context.
///
/// Gives `UNHANG_UNAVAILABLE`, and a count of 0, if there is no driver or no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_cuda_device_count(count: *mut i32) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is valid or NULL.
        let count = unsafe { pointers::out(count, "count") }?.write(0);
        cuda::device_count().map(|found| *count = found)
    })
}

/// Makes a feed on the GPU numbered `device`, for batches of up to `slot_bytes`.
///
/// All pinned and device memory is allocated here, in the device's primary context. No call on a
/// feed changes the calling thread's current context.
///
/// Gives `UNHANG_UNAVAILABLE` if there is no driver, `UNHANG_INVALID` if there is no such device,
/// `UNHANG_EXHAUSTED` if memory is refused, or `UNHANG_FAILED` for another error of the driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_new(
    device: i32,
    slot_bytes: usize,
    options: *const unhang_feed_options,
    feed: *mut *mut unhang_feed,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL.
        let (feed, given) = unsafe {
            (
                new_handle(feed, "feed")?,
                pointers::read_struct(options, "options")?,
            )
        };
        let mut options = FeedOptions::default();
        if given.slots != 0 {
            options.slots = given.slots;
        }
        // SAFETY: a C string or NULL.
        if let Some(name) = unsafe { pointers::text(given.name) } {
            options.name = name;
        }
        *feed = into_handle(unhang_feed(Feed::new(device, slot_bytes, options)?));
        Ok(())
    })
}

/// Waits for a slot to fill. The caller frees it, whether or not it is sent.
///
/// Gives `UNHANG_TIMEOUT`, `UNHANG_CLOSED`, `UNHANG_CANCELLED` or `UNHANG_FAILED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_acquire(
    feed: *mut unhang_feed,
    slot: *mut *mut unhang_feed_slot,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL.
        let (slot, feed) = unsafe { (new_handle(slot, "slot")?, handle(feed, "feed")?) };
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        *slot = into_handle(unhang_feed_slot(feed.0.acquire(timeout)?));
        Ok(())
    })
}

/// Waits for the oldest submitted batch, but not for its copy. The caller frees it.
///
/// Gives `UNHANG_TIMEOUT` or `UNHANG_CANCELLED`; or, after the batches that are queued,
/// `UNHANG_CLOSED` or `UNHANG_FAILED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_next(
    feed: *mut unhang_feed,
    batch: *mut *mut unhang_feed_batch,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL.
        let (batch, feed) = unsafe { (new_handle(batch, "batch")?, handle(feed, "feed")?) };
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        *batch = into_handle(unhang_feed_batch(feed.0.next(timeout)?));
        Ok(())
    })
}

/// How many batches the consumer holds: those that came from `unhang_feed_next`, or whose address
/// has been asked for, and that are not yet freed. Each keeps a slot from the workers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_held(feed: *mut unhang_feed) -> usize {
    // SAFETY: the caller's pointer is valid or NULL.
    call_or(0, || unsafe { handle(feed, "feed") }?.0.held())
}

/// Ends the stream: acquire and submit give `UNHANG_CLOSED`, and so does next after the batches
/// that are queued. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_close(feed: *mut unhang_feed) -> unhang_status {
    // SAFETY: the caller's pointer is valid or NULL.
    call(|| unsafe { handle(feed, "feed") }?.0.close())
}

/// As `unhang_feed_close`, but the stream ends in `UNHANG_FAILED` with this message.
///
/// Gives `UNHANG_CLOSED` or `UNHANG_CANCELLED` if the feed has ended, so that nobody will see it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_fail(
    feed: *mut unhang_feed,
    message: *const c_char,
) -> unhang_status {
    // SAFETY: the caller's pointers are valid or NULL.
    call(|| unsafe {
        handle(feed, "feed")?
            .0
            .fail(Error::failed(pointers::message(message)))
    })
}

/// As `unhang_feed_fail`, with this thread's last error, such as one from `unhang_set_error_detail`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_fail_with_last_error(feed: *mut unhang_feed) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is valid or NULL.
        let feed = unsafe { handle(feed, "feed") }?;
        feed.0.fail(
            last_error::take()
                .unwrap_or_else(|| Error::failed("a producer failed with no message")),
        )
    })
}

/// Wakes every waiter with `UNHANG_CANCELLED`, or with the failure if there has been one, and drops
/// the batches that are queued. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_cancel(feed: *mut unhang_feed) -> unhang_status {
    // SAFETY: the caller's pointer is valid or NULL.
    call(|| unsafe { handle(feed, "feed") }?.0.cancel())
}

/// Waits until the feed's memory is freed, or gives `UNHANG_TIMEOUT`.
///
/// The feed's own thread frees it once the feed has ended, every slot and batch has been freed, and
/// the GPU has finished with them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_wait(
    feed: *mut unhang_feed,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is valid or NULL.
        let feed = unsafe { handle(feed, "feed") }?;
        feed.0.wait(pointers::timeout(timeout_ms, "timeout_ms")?)
    })
}

/// Fills `stats` with the feed's line of the census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_stats(
    feed: *mut unhang_feed,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are valid or NULL.
    call(|| unsafe { super::census::write_stats(stats, &handle(feed, "feed")?.0.stats()?) })
}

/// Cancels the feed and frees the handle. It does not wait for the GPU: see `unhang_feed_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_free(feed: *mut unhang_feed) {
    // SAFETY: the caller gives the handle up.
    unsafe { pointers::free(feed) }
}

/// The slot's memory: `slot_bytes` bytes, aligned to 4096, or NULL after an error.
///
/// It may be used until the slot is sent, submitted or discarded. After that it belongs to another
/// batch, though it stays mapped until the slot is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_slot_data(slot: *mut unhang_feed_slot) -> *mut c_void {
    call_or(null_mut(), || {
        // SAFETY: the caller's pointer is valid or NULL.
        Ok(unsafe { handle(slot, "slot") }?.0.data()?.cast())
    })
}

/// Starts copying the slot's first `bytes` to the GPU, and queues the batch for `unhang_feed_next`.
/// `tag` is any number, and travels with the batch.
///
/// Gives `UNHANG_CLOSED`, `UNHANG_CANCELLED` or `UNHANG_FAILED`. A batch that is too large gives
/// `UNHANG_INVALID`, and leaves the slot as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_slot_submit(
    slot: *mut unhang_feed_slot,
    bytes: usize,
    tag: u64,
) -> unhang_status {
    // SAFETY: the caller's pointer is valid or NULL.
    call(|| unsafe { handle(slot, "slot") }?.0.submit(bytes, tag))
}

/// As `unhang_feed_slot_submit`, but the caller gets the batch, and passes it on in an order of its
/// own: as the output of an ordered map, say. This works on a closed feed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_slot_send(
    slot: *mut unhang_feed_slot,
    bytes: usize,
    tag: u64,
    batch: *mut *mut unhang_feed_batch,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL.
        let (batch, slot) = unsafe { (new_handle(batch, "batch")?, handle(slot, "slot")?) };
        *batch = into_handle(unhang_feed_batch(slot.0.send(bytes, tag)?));
        Ok(())
    })
}

/// Gives an unsent slot back to the feed now, as freeing its last handle would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_slot_discard(slot: *mut unhang_feed_slot) -> unhang_status {
    // SAFETY: the caller's pointer is valid or NULL.
    call(|| unsafe { handle(slot, "slot") }.map(|slot| slot.0.discard()))
}

/// Makes another handle to the same slot. The caller frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_slot_clone(
    slot: *mut unhang_feed_slot,
    clone: *mut *mut unhang_feed_slot,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL.
        let (clone, slot) = unsafe { (new_handle(clone, "clone")?, handle(slot, "slot")?) };
        slot.0.data()?;
        *clone = into_handle(unhang_feed_slot(slot.0.clone()));
        Ok(())
    })
}

/// Frees a handle. The last one discards a slot that was not sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_slot_free(slot: *mut unhang_feed_slot) {
    // SAFETY: the caller gives the handle up.
    unsafe { pointers::free(slot) }
}

/// Gives the batch's device address, and makes `stream` wait for the copy. The caller does not wait.
///
/// `stream` is a `CUstream` or `cudaStream_t` on the feed's device, or NULL for the default stream.
/// It must outlive the batch. Call this once for each stream that will use the batch, and launch
/// that work before the batch is freed. Gives `UNHANG_FAILED` if the context is broken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_batch_data(
    batch: *mut unhang_feed_batch,
    stream: *mut c_void,
    data: *mut *mut c_void,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL, and its stream outlives the batch.
        let (data, batch, stream) = unsafe {
            (
                new_handle(data, "data")?,
                handle(batch, "batch")?,
                Stream::from_raw(stream),
            )
        };
        *data = std::ptr::with_exposed_provenance_mut(batch.0.address(stream)? as usize);
        Ok(())
    })
}

/// The size that the batch was sent with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_batch_bytes(batch: *mut unhang_feed_batch) -> usize {
    // SAFETY: the caller's pointer is valid or NULL.
    call_or(0, || Ok(unsafe { handle(batch, "batch") }?.0.bytes()))
}

/// The tag that the batch was sent with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_batch_tag(batch: *mut unhang_feed_batch) -> u64 {
    // SAFETY: the caller's pointer is valid or NULL.
    call_or(0, || Ok(unsafe { handle(batch, "batch") }?.0.tag()))
}

/// Makes another handle to the same batch. The caller frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_batch_clone(
    batch: *mut unhang_feed_batch,
    clone: *mut *mut unhang_feed_batch,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are valid or NULL.
        let (clone, batch) = unsafe { (new_handle(clone, "clone")?, handle(batch, "batch")?) };
        *clone = into_handle(unhang_feed_batch(batch.0.clone()));
        Ok(())
    })
}

/// Frees a handle. The last one gives the slot back, without waiting: the buffer is overwritten
/// only after the work that is now on the streams given to `unhang_feed_batch_data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_feed_batch_free(batch: *mut unhang_feed_batch) {
    // SAFETY: the caller gives the handle up.
    unsafe { pointers::free(batch) }
}
