//! Dials, accepts and authenticates. What comes out is a [`Link`] to the owner of a card.
//!
//! Every socket, clock and random number of the lifeline lies behind [`Transport`], so all else
//! runs unchanged on a simulated one. Nothing here blocks. It may import `wire`.

mod acceptor;
mod dialer;
mod handshake;
mod link;
mod listen;
mod stream;
mod tcp;

pub use acceptor::{Acceptor, Admission};
pub use dialer::{Dialer, Reply};
pub use handshake::SharedSecret;
pub use link::Link;
pub use listen::{NetworkOptions, addresses};
pub use stream::{Break, Listener, Listening, Stream, Transport, keepalive_period};
pub use tcp::Tcp;
