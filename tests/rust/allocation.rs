//! What queues ask of the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use unhang::queue;

use crate::support::*;

thread_local!(static BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.set(BYTES.get() + layout.size());
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn bytes_allocated_by(work: impl FnOnce()) -> usize {
    let before = BYTES.get();
    work();
    BYTES.get() - before
}

#[test]
fn items_waits_and_timeouts_allocate_nothing() {
    scenario(|| {
        let (producer, consumer) = queue::bounded(1024).unwrap();
        let bytes = bytes_allocated_by(|| {
            while producer.put_timeout(7u64, NOW).is_ok() {}
            producer.put_timeout(7, BRIEFLY).unwrap_err();
            while consumer.get_timeout(NOW).is_ok() {}
            consumer.get_timeout(BRIEFLY).unwrap_err();
        });
        assert_eq!((bytes, consumer.stats().unwrap().consumed), (0, 1024));
    });
}

#[test]
fn a_huge_capacity_costs_no_memory_up_front() {
    scenario(|| {
        let bytes = bytes_allocated_by(|| drop(queue::bounded::<u64>(1 << 50).unwrap()));
        assert!((1..16 * 1024).contains(&bytes), "{bytes} bytes");
    });
}
