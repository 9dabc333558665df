//! How the library's threads wait for each other: no wake-up is lost, and a sleeper uses no CPU.
//!
//! It may import `os`, and nothing else but the crate's errors and deadlines.

mod crowding;
mod event;
pub mod hooks;
#[cfg(loom)]
mod model;
pub mod plain;
mod primitives;
mod user_code;

pub use event::Event;
#[cfg(all(test, loom))]
pub use model::check_orders;
pub use primitives::{
    AtomicBool, AtomicU64, AtomicUsize, Condvar, Mutex, MutexGuard, Receiver, Sender, bounded,
    lock, unbounded, yield_now,
};
pub use user_code::{clean_up, contain};
