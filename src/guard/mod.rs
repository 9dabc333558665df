//! The guard module.
