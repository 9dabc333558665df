//! The C face of census.
