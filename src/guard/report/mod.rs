//! Causes and stalls in words and in JSON. Every function is pure, and writes nothing itself.
//!
//! It may import `config`.

pub mod cause;
pub mod documents;
pub mod whereabouts;

pub use crate::text::in_seconds;
