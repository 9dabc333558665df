//! The C face of progress.
