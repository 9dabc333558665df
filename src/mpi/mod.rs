//! The guard of an MPI job, once, for the C header, the C++ header and `unhang run`.
//!
//! MPI is called only through an [`Engine`], which a binding compiles against its own `mpi.h`, and
//! only on the thread that entered the guard. It may import `guard` and what that imports.

mod aborts;
mod engine;
mod gather;
mod groups;
pub mod linked;
mod names;
pub mod unmodified;

pub use aborts::aborting;
pub use engine::{Engine, NAME_CAPACITY, Place};
