//! Who is connected to whom: a tree for each guard, detours round ranks that do not answer, and
//! bridges between guards. Once all ranks have joined, a healthy job sends nothing here.
//!
//! It may import `wire`, `transport`, `replica` and `detector`.

mod admission;
mod book;
mod bridge;
mod broadcast;
mod detour;
mod gossip;
mod mesh;
mod neighbour;
mod tree;
mod turn;
mod uplink;
mod wills;

pub use bridge::Memory;
pub use mesh::Mesh;
pub use neighbour::{LinkId, Neighbour};
