//! Lists everything that is alive, and stops it: signal all, then wait under one deadline.
//!
//! It may import `sync` and `os`, and knows the objects only through one trait.
//!
//! ```
//! use unhang::{Status, queue, registry};
//!
//! let (producer, consumer) = queue::Options::new().name("batches").open::<u32>()?;
//! assert_eq!(registry::census()[0].name, "batches");
//!
//! registry::cancel_all();
//! assert_eq!(consumer.get().unwrap_err().status(), Status::Cancelled);
//!
//! drop((producer, consumer));
//! assert!(registry::census().is_empty());
//! # Ok::<(), unhang::Error>(())
//! ```

pub(crate) mod activity;
pub(crate) mod current;
pub(crate) mod dead_threads;
pub(crate) mod exit;
mod listing;
mod role;
mod spawn;
mod stats;
mod stopping;
pub(crate) mod threads;
pub(crate) mod uncollected;

pub use current::cancelled;
pub use exit::finish_jobs;
pub use listing::census;
pub(crate) use listing::{Listed, Listing};
pub(crate) use stats::nanoseconds;
pub use stats::{Kind, State, Stats, to_json};
pub(crate) use stopping::cancel_pool;
pub use stopping::{cancel_all, cancel_read_ahead, wait_for_jobs, wait_for_threads};
pub(crate) use threads::Thread;
pub(crate) use uncollected::Uncollected;

pub use crate::sync::hooks::ThreadHooks;
