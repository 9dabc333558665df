//! The C face of map.
