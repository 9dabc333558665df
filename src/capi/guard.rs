//! The C face of guard.
