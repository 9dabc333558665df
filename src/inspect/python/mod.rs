//! Python's stacks, read without the GIL and without calling Python.
//!
//! The interpreter runs on meanwhile, so every pointer may be stale. Each is read through the
//! kernel, each object's type is checked, and each walk is bounded. It imports `elf` and `os`.

mod code;
mod layout;
mod names;
mod objects;
mod runtime;
mod stack;

pub use runtime::{Python, ThreadState};
pub use stack::PythonStack;
