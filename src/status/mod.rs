//! Asks a running job where every rank is.
//!
//! ```
//! let status = unhang::status::ask(&unhang::status::Options::default())?;
//! print!("{}", status.to_text(false));
//! # Ok::<(), unhang::Error>(())
//! ```
//!
//! Each guarded process answers its own user and root on an abstract Unix socket, and passes the
//! question on over the lifeline. Nothing that can be asked changes the job. This folder may import
//! `calls`, `diagnose`, `inspect`, `registry`, the lifeline and `os`, and knows nothing of the guard.

mod address;
mod client;
pub(crate) mod deaths;
mod gather;
pub(crate) mod in_worker;
mod jobs;
mod listener;
mod observe;
pub(crate) mod processes;
mod protocol;
mod recording;
mod responder;
mod sampling;
mod siblings;
mod specimen;
mod stillness;
pub(crate) mod workers;

pub use crate::diagnose::Status;
pub(crate) use address::Identity;
#[doc(hidden)]
pub use gather::examine;

pub(crate) use gather::of_this_rank;
pub use gather::{Options, Target, ask};
pub(crate) use protocol::Roster;
pub(crate) use recording::Wanted;
pub(crate) use responder::{Responder, Standing};
pub(crate) use siblings::Sibling;
#[doc(hidden)]
pub use specimen::Specimen;

#[cfg(fuzzing)]
pub(crate) fn fuzz(bytes: &[u8]) {
    let (text, message) = (String::from_utf8_lossy(bytes), protocol::encode(&()));
    let message = [&message, bytes].concat();
    protocol::decode::<protocol::Request>(&message);
    if let Some(roster) = protocol::decode::<protocol::Reply>(&message).and_then(|it| it.roster) {
        drop(roster.joined.without(&roster.lost).to_string());
    }
    processes::birth_in(&text);
    deaths::cgroup::Cgroup::of(&text).map(|it| it.tightest());
    deaths::memory::of_host(Some(text.into_owned()));
}
