//! The executable and the libraries that are loaded, read without the loader and its lock.
//!
//! Nothing here trusts what it reads, and nothing is mapped: a file that is cut short under a
//! mapping would raise SIGBUS. It imports `tasks` and `os`.

mod bytes;
mod file;
pub(super) mod modules;
mod symbols;

pub use bytes::Bytes;
pub use file::ElfFile;
pub use modules::{Module, Modules};
pub use symbols::Symbols;
