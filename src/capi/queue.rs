//! The queue, with a handle for each end.

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::time::Duration;

use super::boundary::{call, call_or};
use super::census::{unhang_stats, write_stats};
use super::context::{Context, unhang_context_fn, unhang_release_fn};
use super::last_error;
use super::pointers::{self, SizedStruct, handle};
use super::status::unhang_status;
use crate::queue::{Consumer, Options, Producer, Release};
use crate::{Error, Result};

/// A capacity or a depth without a bound. It equals SIZE_MAX.
#[allow(dead_code, reason = "to the core it is only a large number")]
pub const UNHANG_UNBOUNDED: u64 = 18446744073709551615u64;

/// A flag of queues and pools: a failure of the job cancels it, as it does read-ahead.
pub const UNHANG_CANCEL_ON_FAILURE: u64 = 1;

/// A flag of queues: its users let go of one lock, such as Python's GIL, only to wait here. They
/// then take turns in runs of items, so that the lock seldom changes hands.
pub const UNHANG_QUEUE_SHARES_A_LOCK: u64 = 8;

/// A flag of queues: `unhang_producer_set_capacity` may be called. Such a queue is a little slower.
pub const UNHANG_QUEUE_RESIZABLE: u64 = 16;

/// A caller's item. The library only carries it.
///
/// cbindgen:ignore
pub(super) struct Item(pub(super) *mut c_void);

// SAFETY: the header tells callers that items move between threads.
unsafe impl Send for Item {}

/// Releases items with the caller's function, and keeps its context for as long as that may happen.
pub(super) fn releaser(release: unhang_release_fn, context: &Arc<Context>) -> Release<Item> {
    let (release, context) = (context.bind(release), context.clone());
    Release::with(move |item: Item| {
        let _outlives_the_items = &context;
        if let Some(release) = &release {
            // SAFETY: the caller gave this function for these items and this context.
            release.call(|release, context| unsafe { release(item.0, context) });
        }
    })
}

/// The body of a call that hands out an item. `item` is NULL or valid.
#[inline(always)]
pub(super) unsafe fn receive(
    item: *mut *mut c_void,
    timeout_ms: i64,
    get: impl FnOnce(Duration) -> Result<Item>,
) -> Result<()> {
    // SAFETY: this function's rule.
    let item = unsafe { pointers::new_handle(item, "item") }?;
    *item = get(pointers::timeout(timeout_ms, "timeout_ms")?)?.0;
    Ok(())
}

/// How to make a queue.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_queue_options {
    /// The struct's sizeof.
    pub size: usize,
    /// The most items that it holds: 16 by default, or `UNHANG_UNBOUNDED`. A huge capacity costs no
    /// memory up front.
    pub capacity: usize,
    /// Releases each item that no consumer will get. It runs in the last `unhang_consumer_free`, or
    /// in a put that races with it.
    pub release: unhang_release_fn,
    /// Passed to `release`.
    pub context: *mut c_void,
    /// Runs when the last handle of either end is freed.
    pub release_context: unhang_context_fn,
    /// Its name in the census.
    pub name: *const c_char,
    /// Any of `UNHANG_CANCEL_ON_FAILURE`, `UNHANG_QUEUE_SHARES_A_LOCK` and `UNHANG_QUEUE_RESIZABLE`.
    pub flags: u64,
}

// SAFETY: it starts with its size, and has only words, for which zero is valid.
unsafe impl SizedStruct for unhang_queue_options {}

/// The end of a queue that items go into.
pub struct unhang_producer(Producer<Item>);

/// The end of a queue that items come out of.
pub struct unhang_consumer(Consumer<Item>);

/// Makes a queue. The caller frees both `*producer` and `*consumer`.
///
/// An item is any pointer-sized value, NULL too. The end and a failure travel beside the items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_queue_new(
    options: *const unhang_queue_options,
    producer: *mut *mut unhang_producer,
    consumer: *mut *mut unhang_consumer,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let producer = pointers::new_handle(producer, "producer");
        let consumer = pointers::new_handle(consumer, "consumer")?;
        let (producer, given) = (producer?, pointers::read_struct(options, "options")?);
        let known = UNHANG_CANCEL_ON_FAILURE | UNHANG_QUEUE_SHARES_A_LOCK | UNHANG_QUEUE_RESIZABLE;
        let flags = pointers::flags(given.flags, known, "options->flags")?;
        let mut options = Options::new()
            .name(pointers::text(given.name).unwrap_or_default())
            .cancel_on_failure(flags & UNHANG_CANCEL_ON_FAILURE != 0)
            .resizable(flags & UNHANG_QUEUE_RESIZABLE != 0)
            .shares_a_lock(flags & UNHANG_QUEUE_SHARES_A_LOCK != 0);
        if given.capacity != 0 {
            options = options.capacity(given.capacity);
        }
        let context = Context::offered(given.context, given.release_context);
        let ends = options.open_with(releaser(given.release, &context))?;
        context.take();
        *producer = pointers::into_handle(unhang_producer(ends.0));
        *consumer = pointers::into_handle(unhang_consumer(ends.1));
        Ok(())
    })
}

/// Waits for room, and adds `item`. The queue owns the item only on `UNHANG_OK`.
///
/// Otherwise: `UNHANG_TIMEOUT`; `UNHANG_CLOSED` after a close; `UNHANG_FAILED` after a failure;
/// `UNHANG_CANCELLED` after a cancel, or once no consumer is left; `UNHANG_EXHAUSTED` if there is no
/// memory for the queue to grow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_put(
    producer: *mut unhang_producer,
    item: *mut c_void,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is NULL or valid.
        let producer = unsafe { handle(producer, "producer") }?;
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        Ok(producer.0.put_timeout(Item(item), timeout)?)
    })
}

/// Makes one more producer, which the caller frees. A busy thread is fastest with its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_clone(
    producer: *mut unhang_producer,
    clone: *mut *mut unhang_producer,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let clone = pointers::new_handle(clone, "clone")?;
        let another = handle(producer, "producer")?.0.try_clone()?;
        *clone = pointers::into_handle(unhang_producer(another));
        Ok(())
    })
}

/// Changes the bound, and wakes the puts that now fit. It never blocks, and any thread may call it.
///
/// Items beyond a lower bound stay, and puts wait until they are gone. `UNHANG_INVALID` for 0, or if
/// the queue was made without `UNHANG_QUEUE_RESIZABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_set_capacity(
    producer: *mut unhang_producer,
    capacity: usize,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is NULL or valid.
        let producer = unsafe { handle(producer, "producer") }?;
        producer.0.set_capacity(capacity)
    })
}

/// Ends the stream for all producers, and wakes those that wait. It never blocks.
///
/// Consumers get every item that a put accepted, and then `UNHANG_CLOSED`. On a queue that has
/// ended already it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_close(producer: *mut unhang_producer) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(producer, "producer") }?.0.close())
}

/// Ends the stream with a failure. It never blocks, and `message` is copied.
///
/// Consumers get what is queued, and then `UNHANG_FAILED` from every get. The first failure is
/// kept. `UNHANG_CLOSED` or `UNHANG_CANCELLED` means that it came too late for any consumer to see.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_fail(
    producer: *mut unhang_producer,
    message: *const c_char,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let failure = Error::failed(pointers::message(message));
        handle(producer, "producer")?.0.fail(failure)
    })
}

/// As `unhang_producer_fail`, with this thread's last error and its object, which the queue takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_fail_with_last_error(
    producer: *mut unhang_producer,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is NULL or valid.
        let producer = unsafe { handle(producer, "producer") }?;
        let unexplained = || Error::failed("a producer failed with no message");
        producer
            .0
            .fail(last_error::take().unwrap_or_else(unexplained))
    })
}

/// The same as `unhang_consumer_cancel`, from this end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_cancel(producer: *mut unhang_producer) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(producer, "producer") }?.0.cancel())
}

/// Fills `stats` with the queue's line of the census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_stats(
    producer: *mut unhang_producer,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe { write_stats(stats, &handle(producer, "producer")?.0.stats()?) })
}

/// Frees a producer. The last one closes the queue. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_producer_free(producer: *mut unhang_producer) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(producer) }
}

/// Waits for an item. On `UNHANG_OK` the caller owns `*item`; otherwise it is NULL.
///
/// Otherwise: `UNHANG_TIMEOUT`; `UNHANG_CLOSED` or `UNHANG_FAILED` after the last item;
/// `UNHANG_CANCELLED` at once after a cancel, unless the queue had failed before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_consumer_get(
    consumer: *mut unhang_consumer,
    item: *mut *mut c_void,
    timeout_ms: i64,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        receive(item, timeout_ms, |timeout| {
            handle(consumer, "consumer")?.0.get_timeout(timeout)
        })
    })
}

/// Makes one more consumer, which the caller frees. Each item goes to one consumer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_consumer_clone(
    consumer: *mut unhang_consumer,
    clone: *mut *mut unhang_consumer,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        let clone = pointers::new_handle(clone, "clone")?;
        let another = handle(consumer, "consumer")?.0.try_clone()?;
        *clone = pointers::into_handle(unhang_consumer(another));
        Ok(())
    })
}

/// Gives `UNHANG_CANCELLED` to every waiter on both ends, and to every later put and get.
///
/// It only signals: what is queued is released when the last consumer is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_consumer_cancel(consumer: *mut unhang_consumer) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(consumer, "consumer") }?.0.cancel())
}

/// How many items are queued. NULL, or a handle inherited through fork, gives 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_consumer_length(consumer: *mut unhang_consumer) -> usize {
    // SAFETY: the caller's pointer is NULL or valid.
    call_or(0, || Ok(unsafe { handle(consumer, "consumer") }?.0.len()))
}

/// Fills `stats` with the queue's line of the census.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_consumer_stats(
    consumer: *mut unhang_consumer,
    stats: *mut unhang_stats,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe { write_stats(stats, &handle(consumer, "consumer")?.0.stats()?) })
}

/// Frees a consumer. The last one cancels the queue, and releases what is queued on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_consumer_free(consumer: *mut unhang_consumer) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(consumer) }
}
