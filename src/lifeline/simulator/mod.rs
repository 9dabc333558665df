//! Runs the real lifeline of every rank of a job on a simulated network and clock, in one thread.
//!
//! A seed fixes the whole run. It is for tests and benchmarks, and may import all of the lifeline.

mod network;
mod simulation;
#[cfg(test)]
mod tests;

pub use network::Traffic;
pub use simulation::{ProcessId, Simulation, error_of};
