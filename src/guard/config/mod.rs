//! What a guard is given: options, limits and variables, all checked before anything is started.
//!
//! It imports nothing of the guard's.

mod limits;
mod options;
mod settings;

pub use limits::Limits;
pub use options::{Failure, Group, Hook, HookKind, OnDeadline, Options, Probe, Rendezvous, Sample};
pub use settings::{Settings, interfaces, is_disabled, path};
