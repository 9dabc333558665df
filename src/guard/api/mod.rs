//! What a trainer calls, on its own thread: handles, sections, steps, and the ways out of a guard.
//!
//! The user's hooks run from here, with no lock held. It may import every other part of the guard.

mod adoption;
mod current;
mod exit;
mod handle;
mod leaving;
mod section;

pub use current::{
    Step, check, disarm, fail, has_finished, is_active, is_ahead_of_others, outcome, raise,
    set_label, step, watch_signals,
};
pub(crate) use current::{
    failing_since, is_held_by_another_rank, last_words_in_a_worker, leave_group,
    longest_section_beside,
};
pub use handle::Guard;
pub use section::{Protection, Section, protect};
