//! One non-blocking connection that carries frames, in bounded memory.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::frame::{FRAME_LIMIT, Frame};
use crate::os::poll::Poll;
use crate::os::tcp;
use crate::os::unshared::Unshared;

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// In order: nothing that the peer sent is missing.
    Closed,
    Reset,
    Refused,
    /// A timeout, no route, or garbage.
    Other,
}

impl From<io::Error> for Break {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionReset
            | io::ErrorKind::ConnectionAborted
            | io::ErrorKind::BrokenPipe => Self::Reset,
            io::ErrorKind::ConnectionRefused => Self::Refused,
            _ => Self::Other,
        }
    }
}

pub struct Link {
    socket: Unshared<Socket>,
    pub peer: SocketAddr,
    pub opened: Instant,
    is_connecting: bool,
    /// A failed write takes the socket's error, yet what came before it must still be read.
    write_error: Option<Break>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

/// How often an idle connection is probed, for a host to be given up after `unreachable`.
pub fn keepalive_period(unreachable: Duration) -> Duration {
    (unreachable / 6).clamp(Duration::from_secs(1), Duration::from_secs(60))
}

impl Link {
    fn new(socket: Unshared<Socket>, peer: SocketAddr, is_connecting: bool) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        Ok(Self {
            socket,
            peer,
            opened: Instant::now(),
            is_connecting,
            write_error: None,
            inbox: Vec::new(),
            outbox: Vec::new(),
        })
    }

    pub fn dial(peer: SocketAddr) -> Result<Self, Break> {
        let socket = Unshared::open(|| Socket::new(Domain::for_address(peer), Type::STREAM, None))?;
        let link = Self::new(socket, peer, true)?;
        match link.socket.connect(&peer.into()) {
            Err(error) if !tcp::is_in_progress(&error) => Err(error.into()),
            _ => Ok(link),
        }
    }

    pub fn accept(listener: &Socket) -> io::Result<Self> {
        let mut peer = None;
        let socket = Unshared::open(|| {
            let (socket, address) = listener.accept()?;
            peer = address.as_socket();
            Ok(socket)
        })?;
        let peer = peer.ok_or(io::ErrorKind::ConnectionAborted)?;
        Self::new(
            socket,
            SocketAddr::new(peer.ip().to_canonical(), peer.port()),
            false,
        )
    }

    /// Has the kernel end the connection once the peer's host has been silent for `unreachable`.
    pub fn keep_alive(&self, unreachable: Duration) {
        let period = keepalive_period(unreachable);
        let _ = self
            .socket
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(period).with_interval(period));
        let _ = self
            .socket
            .set_tcp_user_timeout(Some(unreachable.clamp(period, Duration::from_secs(86_400))));
    }

    pub fn silence(&self) -> Duration {
        tcp::silence(&*self.socket)
    }

    pub fn watch(&self, poll: &mut Poll) {
        poll.watch(
            self.socket.as_raw_fd(),
            self.is_connecting || !self.outbox.is_empty(),
        );
    }

    pub fn is_ready(&self, poll: &Poll) -> bool {
        poll.is_ready(self.socket.as_raw_fd())
    }

    /// Whether the connection has been made.
    pub fn check_connected(&mut self) -> Result<bool, Break> {
        if self.is_connecting {
            if let Some(error) = self.socket.take_error()? {
                return Err(error.into());
            }
            let Ok(peer) = self.socket.peer_addr() else {
                return Ok(false);
            };
            // Dialling a free local port can, by chance, connect the socket to itself.
            if self.socket.local_addr().is_ok_and(|local| local == peer) {
                return Err(Break::Refused);
            }
            self.is_connecting = false;
        }
        Ok(true)
    }

    pub fn has_unread(&self) -> bool {
        !self.inbox.is_empty()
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

    pub fn flush(&mut self) {
        while !self.is_connecting && !self.outbox.is_empty() {
            match self.socket.send_with_flags(&self.outbox, tcp::NO_SIGPIPE) {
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
            let mut chunk = [0; 4096];
            match (&*self.socket).read(&mut chunk) {
                Ok(0) => return Err(self.write_error.unwrap_or(Break::Closed)),
                Ok(count) => self.inbox.extend(&chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
