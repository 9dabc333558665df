//! The prefetch module.
