//! The once module.
