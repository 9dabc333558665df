//! The one owner of the guard's state. It turns what happens into the policy's events, and carries
//! its actions out. It decides nothing, and runs none of the user's code under its lock.
//!
//! It may import `config`, `report`, `policy`, `status`, `launcher`, the lifeline, the registry and `os`.

pub mod active;
mod connection;
mod executor;
mod inquiry;
mod last_words;
mod member;
#[cfg(all(test, loom))]
mod models;
mod output;
mod owner;
mod state;
mod steps;
mod watchdog;

pub use connection::Meeting;
pub use member::Member;
pub use owner::{Runtime, TASK_PATIENCE};
pub use state::{State, now_us};
pub use steps::STEPS;
