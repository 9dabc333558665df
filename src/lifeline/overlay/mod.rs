//! Who is connected to whom: a tree for each guard, detours round ranks that do not answer, and
//! bridges between guards. Once all ranks have joined, a healthy job sends nothing here.
//!
//! It may import `wire`, `transport`, `replica` and `detector`.

mod admission;
mod book;
mod bridge;
mod broadcast;
mod detour;
mod neighbour;
mod tree;
mod turn;
mod uplink;

pub use admission::{Callee, two_claims};
pub use book::Book;
pub use bridge::{Bridges, Memory};
pub use broadcast::Broadcasts;
pub use detour::Detours;
pub use neighbour::{LinkId, Neighbour, Role};
pub use turn::Turn;
pub use uplink::Uplink;
