//! The guard: when one rank fails, every rank says why and is gone in seconds, and a healthy job is
//! never harmed.
//!
//! ```
//! use unhang::guard::{Guard, Hook, Options, Step};
//!
//! let mut options = Options::default();
//! options.clean = Some(Hook::new(|| Ok(()))); // destroy the process group here
//! Guard::run(options, |guard| {
//!     for _batch in 0..100 {
//!         if guard.step()? == Step::Stop {
//!             break;
//!         }
//!     }
//!     Ok(())
//! })?;
//! # Ok::<(), unhang::Error>(())
//! ```

mod adoption;
mod cause;
mod connection;
mod current;
mod handle;
mod job;
mod lane;
mod leaving;
mod limits;
mod machine;
#[cfg(test)]
mod machine_properties;
mod member;
#[cfg(all(test, loom))]
mod models;
mod options;
mod preemption;
mod reporter;
mod section;
mod settings;
mod stall;
mod state;
mod steps;
mod telling;
mod watch;
mod watchdog;

pub use cause::{EXIT_FAILED, EXIT_FOLLOWED, EXIT_STALLED};
pub use current::{
    Outcome, Step, check, disarm, fail, has_finished, is_active, outcome, raise, set_label, step,
};
pub use handle::Guard;
pub use options::{Failure, Hook, OnDeadline, Options, Probe, Rendezvous};
pub use section::{Protection, Section, protect};
pub use settings::is_disabled;

pub use crate::lifeline::{Cause, CauseKind};
use crate::os::fork::PerProcess;

/// The active job's steps. It is process-wide, so that `step` needs no lock to find it.
static STEPS: PerProcess<steps::Steps> = PerProcess::new();
