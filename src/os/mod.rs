//! Every call into libc, behind safe functions. What is specific to Linux stays here.
//!
//! It may import only the crate's errors, deadlines and text.

pub mod at_exit;
pub mod bare_thread;
pub mod cxx;
pub mod exec;
pub mod file_system;
pub mod follow;
pub mod fork;
pub mod fork_lock;
pub mod imports;
pub mod interrupt;
pub mod isolated;
pub mod join;
pub mod last_call;
pub mod loader;
pub mod monitor;
pub mod output;
pub mod own_memory;
pub mod peer;
pub mod peer_thread;
pub mod poll;
pub mod process;
pub mod python;
pub mod signal_stack;
pub mod signals;
pub mod system_calls;
pub mod tcp;
pub mod terminal;
pub mod tether;
pub mod thread;
pub mod thread_id;
pub mod thread_sanitizer;
pub mod unshared;
pub mod wakeup;
