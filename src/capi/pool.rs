//! The C face of pool.
