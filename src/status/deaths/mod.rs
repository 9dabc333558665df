//! Finds out why a process ends: this one as a signal comes, or another once it has gone.
//!
//! It gives the lifeline's plain facts, and decides nothing. It may import `inspect`, `diagnose`,
//! the lifeline, `os`, and the rest of `status` that is not about answering.

pub(super) mod cgroup;
pub(super) mod memory;
mod scribe;
pub mod worker_words;

pub use memory::{MemoryWatch, explain};
pub use scribe::Scribe;
