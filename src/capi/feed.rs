//! The C face of feed.
