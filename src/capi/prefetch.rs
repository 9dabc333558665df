//! The C face of prefetch.
