//! The C face of once.
