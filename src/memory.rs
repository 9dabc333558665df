//! Keeps a backlog from growing into the last of the memory, where a refused allocation aborts.
//!
//! Stable Rust and crossbeam allocate a job or a queue's next block with no way to fail. So whoever
//! adds to a long backlog first checks that much more than that can still be had.

use std::hint::black_box;

use crate::{Error, Result, Status};

/// From this many entries on, a backlog is long. A short one is not worth the check's cost.
pub(crate) const LONG: usize = 1024;

/// Below glibc's threshold for `mmap`, so that the check makes no system call.
const HEADROOM_BYTES: usize = 32 * 1024;

/// It is fixed, as there is no memory to format a message in.
pub(crate) const EXHAUSTED: Error = Error::fixed(
    Status::Exhausted,
    "there is no memory for a longer backlog: take items out sooner, or queue fewer at a time",
);

pub(crate) fn check_headroom() -> Result<()> {
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(HEADROOM_BYTES);
    // An unused allocation would be optimised away.
    black_box(probe);
    reserved.map_err(|_| EXHAUSTED)
}
