//! The C face of source.
