//! Named worker threads that run single jobs, and map functions over sources.
//!
//! A submitted job is finished, at the latest when the process exits, unless it is cancelled. A map
//! is read-ahead: it is lazy, bounded, and stops when it is dropped.
//!
//! It may import `prefetch`, `queue`, `registry`, `traceback`, `sync` and `os`.
//!
//! ```
//! use unhang::pool::Pool;
//!
//! let pool = Pool::new(2)?;
//! let save = pool.submit(|| Ok("saved"))?;
//! let squares = pool.map(0u64.., |n| Ok(n * n))?; // An endless source is fine.
//!
//! assert_eq!(squares.take(4).collect::<Result<Vec<_>, _>>()?, [0, 1, 4, 9]);
//! assert_eq!(save.join()?, "saved");
//! # Ok::<(), unhang::Error>(())
//! ```

mod handle;
mod job;
mod map;
mod mapping;
#[cfg(all(test, loom))]
mod models;
mod state;
mod stopping;
mod window;
mod workers;

pub use handle::{MOST_WORKERS, Options, Pool, worker_index};
pub use job::Job;
pub use map::{Map, MapOptions};
