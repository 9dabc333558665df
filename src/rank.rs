//! The rank module.
