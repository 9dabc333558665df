//! The C face of queue.
