//! Causes and stalls in words and in JSON. Every function is pure, and writes nothing itself.
//!
//! It may import `config`, and the names of files and signals.

pub mod cause;
pub mod death;
pub mod documents;
pub mod restart;
pub mod whereabouts;

pub use crate::text::in_seconds;
