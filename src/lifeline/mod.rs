//! The lifeline module.
