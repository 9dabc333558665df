//! Makes a training job stop properly: nothing hangs, nothing leaks, and the first error is never
//! lost.
//!
//! This crate is the core of the shared library `libunhang`, and works as a plain Rust dependency
//! too. A process must hold one copy, so use either the crate or the shared library, not both.

#![deny(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("unhang supports Linux only");

#[doc(hidden)]
pub mod calls;
#[allow(unsafe_code)]
mod capi;
mod cli;
#[allow(unsafe_code)]
pub mod cuda;
#[doc(hidden)]
pub mod diagnose;
mod env;
mod error;
mod file;
#[cfg(fuzzing)]
pub mod fuzzing;
pub mod guard;
#[doc(hidden)]
pub mod inspect;
mod launcher;
#[doc(hidden)]
pub mod lifeline;
mod memory;
mod mpi;
pub mod once;
#[allow(unsafe_code)]
mod os;
pub mod pool;
pub mod prefetch;
pub mod progress;
pub mod queue;
pub mod rank;
pub mod registry;
mod section_server;
pub mod status;
mod sync;
mod text;
mod timeout;
mod traceback;

pub use error::{Error, Result, Status};
pub use timeout::Deadline;
