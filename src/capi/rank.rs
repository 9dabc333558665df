//! The C face of rank.
