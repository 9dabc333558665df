//! The CUDA feed: a fixed ring of pinned slots and device buffers, whose copies overlap the trainer's
//! kernels. No slot is reused, and no memory freed, while a copy or a kernel can still touch it.
//!
//! It may import `registry`, `sync` and `os`.

mod batch;
mod buffer;
mod context;
mod driver;
mod exit;
mod feed;
mod memory;
mod ring;
mod slot;

pub use batch::Batch;
pub use context::Stream;
pub(crate) use driver::describe_driver;
pub use feed::{Feed, FeedOptions};
pub use slot::Slot;

/// How many GPUs this process sees. It starts the driver, but makes no context.
pub fn device_count() -> crate::Result<i32> {
    driver::Driver::get()?.device_count()
}
