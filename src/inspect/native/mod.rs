//! Native stacks: return addresses from memory alone, and their names from files afterwards.
//!
//! It imports `elf`, `library` and `os`.

mod demangle;
mod machine;
mod names;
mod rules;
mod unwind;

pub use machine::SP;
pub use names::{Names, from_exports, with_lines, with_symbols};
pub use unwind::{NativeStack, Registers, Unwinder};
