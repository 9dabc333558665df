//! The real transport. A descriptor that the program has closed is never used again.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::listen::{self, NetworkOptions};
use super::stream::{Break, Listener, Listening, Stream, Transport, keepalive_period};
use crate::Result;
use crate::lifeline::wire::{Frame, Secret};
use crate::os::last_call::Line;
use crate::os::poll::Poll;
use crate::os::unshared::Unshared;
use crate::os::{process, tcp};

pub struct Tcp;

/// Equal for exactly those processes that share a loopback interface. Host names are not.
fn network_identity() -> Option<String> {
    let boot = crate::file::read_text("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok()?;
    Some(format!("{}/{}", boot.trim(), namespace.ino()))
}

impl Transport for Tcp {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn random(&self) -> Result<Secret> {
        Secret::random()
    }

    fn listen(&self, options: &NetworkOptions, rank: u32) -> Result<Listening> {
        let bound = listen::listen(options, rank)?;
        Ok(Listening {
            listener: Box::new(TcpListener {
                socket: bound.socket,
                place: bound.place,
            }),
            host: process::host_name(),
            network: network_identity().filter(|_| bound.is_on_loopback),
            port: bound.place.port(),
            addresses: bound.addresses,
        })
    }

    fn dial(&self, address: SocketAddr) -> Result<Box<dyn Stream>, Break> {
        let stream =
            TcpStream::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
        match stream.0.get()?.connect(&address.into()) {
            Err(error) if !tcp::is_in_progress(&error) => Err(error.into()),
            _ => Ok(Box::new(stream)),
        }
    }
}

struct TcpListener {
    socket: Unshared<Socket>,
    place: SocketAddr,
}

impl Listener for TcpListener {
    fn watch(&self, poll: &mut Poll) {
        poll.watch(self.socket.number(), false);
    }

    fn is_ready(&self, poll: &Poll) -> bool {
        poll.is_ready(self.socket.number())
    }

    fn mend(&mut self) -> io::Result<bool> {
        let was_closed = self.socket.get().is_err();
        if was_closed {
            (self.socket, _) = listen::bind(self.place)?;
        }
        Ok(was_closed)
    }

    fn accept(&mut self) -> io::Result<(Box<dyn Stream>, IpAddr)> {
        let mut peer = None;
        let stream = TcpStream::open(|| {
            let (socket, address) = self.socket.get()?.accept()?;
            peer = address.as_socket();
            Ok(socket)
        })?;
        let peer = peer.ok_or(io::ErrorKind::ConnectionAborted)?;
        Ok((Box::new(stream), peer.ip().to_canonical()))
    }
}

struct TcpStream(Unshared<Socket>, Option<Line>);

impl TcpStream {
    fn open(open: impl FnOnce() -> io::Result<Socket>) -> io::Result<Self> {
        let owner = Unshared::open(open)?;
        let socket = owner.get()?;
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        Ok(Self(owner, None))
    }
}

impl Drop for TcpStream {
    /// No handler may be writing when the number is given back.
    fn drop(&mut self) {
        self.1 = None;
    }
}

impl Stream for TcpStream {
    fn watch(&self, poll: &mut Poll, for_writing_too: bool) {
        poll.watch(self.0.number(), for_writing_too);
    }

    fn is_ready(&self, poll: &Poll) -> bool {
        poll.is_ready(self.0.number())
    }

    fn is_connected(&mut self) -> Result<bool, Break> {
        let socket = self.0.get()?;
        if let Some(error) = socket.take_error()? {
            return Err(error.into());
        }
        match (socket.peer_addr(), socket.local_addr()) {
            // Dialling a free local port can, by chance, connect the socket to itself.
            (Ok(peer), Ok(local)) if peer == local => Err(Break::Refused),
            (peer, _) => Ok(peer.is_ok()),
        }
    }

    fn read(&mut self, inbox: &mut Vec<u8>) -> io::Result<usize> {
        let mut chunk = [0; 4096];
        let count = self.0.get()?.read(&mut chunk)?;
        inbox.extend_from_slice(&chunk[..count]);
        Ok(count)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.iter().for_each(Line::take);
        let count = self.0.get()?.send_with_flags(bytes, tcp::NO_SIGPIPE)?;
        if count == bytes.len() {
            self.1.iter().for_each(Line::release);
        }
        Ok(count)
    }

    fn carry_last_words(&mut self) {
        self.1 = Line::open(&self.0, Frame::bare_words);
    }

    fn keep_alive(&self, unreachable: Duration) {
        let period = keepalive_period(unreachable);
        let keepalive = TcpKeepalive::new().with_time(period).with_interval(period);
        let timeout = unreachable.clamp(period, Duration::from_secs(86_400));
        if let Ok(socket) = self.0.get() {
            let _ = socket.set_tcp_keepalive(&keepalive);
            let _ = socket.set_tcp_user_timeout(Some(timeout));
        }
    }

    fn silence(&self) -> Duration {
        self.0.get().map_or(Duration::ZERO, tcp::silence)
    }
}
