//! Every decision of the guard: [`Event`]s and [`Readings`] in, [`Action`]s and [`Controls`] out.
//!
//! It has no thread, socket, signal or clock, so its tests need none. It may import `config`,
//! `report` and the lifeline's facts.

mod announcer;
mod context;
mod deaths;
mod exiting;
mod findings;
mod losses;
pub(super) mod machine;
#[cfg(test)]
mod machine_properties;
mod messages;
mod monitoring;
mod orphans;
mod preemption;
#[cfg(test)]
mod scenarios;
mod sections;
mod signalling;
mod stall;
mod state;
mod uneven;

pub use messages::{Action, Diagnosis, Event, Readings};
pub use preemption::Ruling;
pub use sections::{Needs, OpenSection};
pub use state::{History, Outcome, Policy};
