//! Turns the ranks' merged answers into a [`Status`]: groups with the odd ones first, a finding,
//! and three forms to show them in.
//!
//! Every function is pure. Names stay text in each form. It may import the plain data of `inspect`,
//! `calls` and `registry`, and the lifeline's `RankSet`.

mod ends;
mod evidence;
mod finding;
mod fold;
mod item;
mod json;
mod pace;
mod picture;
mod places;
mod rules;
pub mod slow;
mod status;
#[cfg(test)]
mod tests;
pub mod waits;
mod words;

pub use ends::not_started;
pub use evidence::{Absence, Evidence, Silence};
pub use finding::{Finding, Kind};
pub(crate) use fold::{file_name, innermost_places, phrases};
pub use item::{Item, Life, Phase, Progress, WORKER_KIND, is_unhangs};
pub use pace::{Course, counts};
pub use status::Status;
