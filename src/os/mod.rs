//! Every call into libc, behind safe functions. What is specific to Linux stays here.

pub mod fork;
pub mod output;
pub mod thread;
