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
//!
//! Each of its folders imports only those after it: `startup`, `api`, `runtime`, `policy`,
//! `report`, `config`.

mod api;
mod config;
mod policy;
mod report;
mod runtime;
pub(crate) mod startup;

pub use api::{
    Guard, Protection, Section, Step, check, disarm, fail, has_finished, is_active, outcome,
    protect, raise, set_label, step, watch_signals,
};
pub(crate) use api::{
    failing_since, is_ahead_of_others, is_held_by_another_rank, last_words_in_a_worker,
    leave_group, longest_section_beside,
};
pub use config::{Failure, Hook, OnDeadline, Options, Probe, Rendezvous, is_disabled};
pub(crate) use config::{Group, HookKind, Limits, Sample, interfaces};
pub use policy::Outcome;
pub use report::cause::{EXIT_FAILED, EXIT_FOLLOWED, EXIT_STALLED};

pub use crate::lifeline::{Cause, CauseKind};
