//! What the lifeline needs of a network and a clock.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::listen::NetworkOptions;
use crate::Result;
use crate::lifeline::wire::Secret;
use crate::os::poll::Poll;

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// In order: nothing that the peer sent is missing.
    Closed,
    Reset,
    Refused,
    /// A timeout, no route, garbage, or a descriptor that the program closed.
    Other,
}

impl From<io::Error> for Break {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            ConnectionReset | ConnectionAborted | BrokenPipe => Self::Reset,
            ConnectionRefused => Self::Refused,
            _ => Self::Other,
        }
    }
}

/// How often an idle connection is probed, for a host to be given up after `unreachable`.
pub fn keepalive_period(unreachable: Duration) -> Duration {
    (unreachable / 6).clamp(Duration::from_secs(1), Duration::from_secs(60))
}

pub trait Transport: Send + Sync {
    fn now(&self) -> Instant;
    fn random(&self) -> Result<Secret>;
    fn listen(&self, options: &NetworkOptions, rank: u32) -> Result<Listening>;
    /// Starts a connection.
    fn dial(&self, address: SocketAddr) -> Result<Box<dyn Stream>, Break>;
}

/// A listener, and what a card says about it.
pub struct Listening {
    pub listener: Box<dyn Listener>,
    pub host: String,
    pub network: Option<String>,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

pub trait Listener: Send {
    fn watch(&self, poll: &mut Poll);
    fn is_ready(&self, poll: &Poll) -> bool;
    /// Listens again if the program has closed the socket, and says whether it had.
    fn mend(&mut self) -> io::Result<bool>;
    fn accept(&mut self) -> io::Result<(Box<dyn Stream>, IpAddr)>;
}

/// A connection. Dropping it closes it, and a call that would block gives `WouldBlock`.
pub trait Stream: Send {
    fn watch(&self, poll: &mut Poll, for_writing_too: bool);
    fn is_ready(&self, poll: &Poll) -> bool;
    fn is_connected(&mut self) -> Result<bool, Break>;
    /// Adds some bytes to `inbox`, and says how many. None at all is the end.
    fn read(&mut self, inbox: &mut Vec<u8>) -> io::Result<usize>;
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize>;
    /// Lets a signal's handler put a frame after each write that is taken whole from now on.
    fn carry_last_words(&mut self) {}
    /// Has the connection end once the peer's host has been silent for `unreachable`.
    fn keep_alive(&self, unreachable: Duration);
    /// How long ago the peer's host last acknowledged anything.
    fn silence(&self) -> Duration;
}
