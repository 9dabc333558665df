//! Observes this process: its threads, and where each of them is.

mod options;
mod snapshot;

pub use options::{Native, Options};
pub use snapshot::{Cut, Frame, Gap, Language, Snapshot, Stack, Stage, State, SystemCall, Thread};

/// What this process is doing now. It never fails: what cannot be had is in [`Snapshot::gaps`].
pub fn snapshot(_options: &Options) -> Snapshot {
    Snapshot {
        pid: std::process::id(),
        gaps: vec![Gap::Threads("threads are not read yet".into())],
        ..Snapshot::default()
    }
}
