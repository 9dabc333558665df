//! The C ABI: one file for each C object. These files convert types and errors, and hold no logic.
//!
//! Doc comments here are the C manual, as cbindgen copies them into `unhang.h`. Every function
//! trusts its caller to pass pointers that are NULL or valid for what that comment describes.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod status;

mod boundary;
mod context;
mod function;
mod last_error;
mod pointers;
mod set_error;

mod queue;

mod source;

mod prefetch;

mod pool;

mod map;

mod answer;
mod census;

mod uncollected;

mod rank;

mod once;

mod progress;

mod guard;
mod guard_failure;
mod guard_options;
mod guard_probe;
mod guard_section;
mod script;

mod dead_thread;
mod engine_call;
mod recorder;

mod keep;
mod mpi;
mod mpi_engine;
/// cbindgen:ignore
mod mpi_interposer;
mod rendezvous_poll;
mod section_server;
mod terminate;

mod child;

mod feed;

mod inspect;
mod workers;
