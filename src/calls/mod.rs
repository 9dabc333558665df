//! What a rank says about its calls to the collective engine. It observes, and concludes nothing.
//!
//! A [`Record`] is one rank's, and [`Records`] holds many, with equal parts stored once. It may
//! import `os`, `sync` and the lifeline's `RankSet`.

mod call;
mod members;
#[cfg(all(test, loom))]
mod models;
mod record;
mod recorder;
mod recorders;

pub use call::{Call, CallState, Doubt, Doubts, Operation};
pub use members::Members;
pub use record::{Group, GroupRecord, Membership, Part, Progress, Record, Records};
pub use recorder::{Entry, Recorder, Repeats, Ticket};
pub use recorders::{Registered, blocked_at, check_with, doubt_all, note_thread, recorded, total};
