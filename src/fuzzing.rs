//! What the fuzzers need of the private parts. It exists only in their builds.

use crate::diagnose::{Evidence, Status};
pub use crate::guard::startup::board::fuzz as visit_store;
pub use crate::os::own_memory::MANGLER;

/// What `unhang status` concludes.
pub fn status_of(evidence: Evidence) -> Status {
    Status::new(evidence)
}

/// Gives `bytes` to each parser of what the kernel writes, or a process of the same user.
pub fn read_as_local_text(bytes: &[u8]) {
    crate::status::fuzz(bytes);
    crate::inspect::fuzz(bytes);
}

/// The guard's limits, from the variables.
pub fn read_limits() -> crate::Result<()> {
    crate::guard::Limits::from_variables(&Default::default()).map(drop)
}
