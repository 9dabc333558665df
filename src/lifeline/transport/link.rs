//! One connection that carries frames, in bounded memory.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::stream::{Break, Stream, Transport};
use crate::lifeline::wire::{FRAME_LIMIT, Frame};
use crate::os::poll::Poll;

pub struct Link {
    stream: Box<dyn Stream>,
    pub peer: IpAddr,
    pub opened: Instant,
    is_connecting: bool,
    /// A failed write takes the socket's error, yet what came before it must still be read.
    write_error: Option<Break>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

impl Link {
    pub fn accepted(stream: Box<dyn Stream>, peer: IpAddr, opened: Instant) -> Self {
        Self {
            stream,
            peer,
            opened,
            is_connecting: false,
            write_error: None,
            inbox: Vec::new(),
            outbox: Vec::new(),
        }
    }

    pub fn dial(transport: &dyn Transport, peer: SocketAddr) -> Result<Self, Break> {
        let link = Self::accepted(transport.dial(peer)?, peer.ip(), transport.now());
        Ok(Self {
            is_connecting: true,
            ..link
        })
    }

    pub fn keep_alive(&self, unreachable: Duration) {
        self.stream.keep_alive(unreachable);
    }

    pub fn carry_last_words(&mut self) {
        self.stream.carry_last_words();
    }

    pub fn silence(&self) -> Duration {
        self.stream.silence()
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.stream
            .watch(poll, self.is_connecting || !self.outbox.is_empty());
    }

    /// Whether there may be something to receive. A handshake can read past its own last frame.
    pub fn is_ready(&self, poll: &Poll) -> bool {
        !self.inbox.is_empty() || self.write_error.is_some() || self.stream.is_ready(poll)
    }

    pub fn is_connecting(&self) -> bool {
        self.is_connecting
    }

    /// Whether the connection has been made.
    pub fn check_connected(&mut self) -> Result<bool, Break> {
        self.is_connecting = self.is_connecting && !self.stream.is_connected()?;
        Ok(!self.is_connecting)
    }

    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    /// Queues a frame, unless the peer has long stopped reading.
    pub fn queue(&mut self, frame: &Frame) {
        if self.outbox.len() < 4 * FRAME_LIMIT {
            frame.encode(&mut self.outbox);
        }
    }

    pub fn send(&mut self, frame: &Frame) {
        self.queue(frame);
        self.flush();
    }

    pub fn flush(&mut self) {
        while !self.is_connecting && !self.outbox.is_empty() {
            match self.stream.write(&self.outbox) {
                Ok(count) if count < self.outbox.len() => drop(self.outbox.drain(..count)),
                Ok(_) => self.outbox = Vec::new(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.write_error.get_or_insert(error.into());
                    self.outbox = Vec::new();
                }
            }
        }
    }

    /// The next frame of at most `limit` bytes, or `None` if no whole one has come.
    pub fn receive(&mut self, limit: usize) -> Result<Option<Frame>, Break> {
        loop {
            if let Some((frame, length)) =
                Frame::decode(&self.inbox, limit).map_err(|_| Break::Other)?
            {
                self.inbox = self.inbox.split_off(length);
                return Ok(Some(frame));
            }
            let how = match self.stream.read(&mut self.inbox) {
                Ok(0) => self.write_error.unwrap_or(Break::Closed),
                Ok(_) => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => error.into(),
            };
            // Half a frame shows that the peer had more to send, and its goodbye may have been next.
            return Err(if self.inbox.is_empty() {
                how
            } else {
                Break::Other
            });
        }
    }
}
