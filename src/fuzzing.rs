//! What the fuzzers need of the private parts. It exists only in their builds.

use crate::diagnose::{Evidence, Status};
pub use crate::os::own_memory::MANGLER;

/// What `unhang status` concludes.
pub fn status_of(evidence: Evidence) -> Status {
    Status::new(evidence)
}
