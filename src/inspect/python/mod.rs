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

use crate::os::own_memory;

/// The pointer or the size at `offset` in the struct at `address`.
fn word(address: u64, offset: u64) -> Option<u64> {
    own_memory::get(address.checked_add(offset)?)
}
