//! A process's socket and its clients. It never blocks, and takes only its own user and root.
//!
//! Whatever clients do, they hold a few descriptors for a few seconds, and wake it seldom.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

use super::address::{Address, Identity};
use super::protocol::{self, REQUEST_LIMIT, Request};
use crate::Deadline;
use crate::os::poll::Poll;
use crate::os::unshared::Unshared;
use crate::os::{peer, process};

const CLIENT_LIMIT: usize = 32;
const BACKLOG: i32 = 1024;
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
/// With no room for more, a client gets only this long to ask, or to read.
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(500);
const PAUSE_AFTER_ACCEPTING: Duration = Duration::from_millis(5);
/// Short enough that a backlog full of them is gone within a second.
const PAUSE_AFTER_STRANGERS: Duration = Duration::from_millis(25);
const PAUSE_AFTER_TROUBLE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientId(u64);

enum Stage {
    Asking,
    Waiting,
    /// With how much has been sent.
    Reading(Arc<[u8]>, usize),
}

struct Client {
    id: ClientId,
    socket: Unshared<Socket>,
    stage: Stage,
    since: Instant,
}

#[derive(Default)]
pub struct Listener {
    bound: Option<(Unshared<Socket>, Option<Identity>)>,
    paused_until: Option<Instant>,
    clients: Vec<Client>,
    accepted: u64,
}

fn bind(address: &SockAddr) -> io::Result<Unshared<Socket>> {
    Unshared::open(|| {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.bind(address)?;
        socket.listen(BACKLOG).map(|()| socket)
    })
}

fn accept(listener: &Unshared<Socket>) -> io::Result<Unshared<Socket>> {
    // A `fork` that is stuck in a handler is a hang to be asked about, so nothing waits for it.
    let socket = Unshared::briefly(listener.get()?.accept()?.0)?;
    socket.get()?.set_nonblocking(true)?;
    Ok(socket)
}

fn may_ask(socket: &Unshared<Socket>) -> bool {
    let peer = socket.get().and_then(peer::of);
    peer.is_ok_and(|peer| peer.user == 0 || peer.user == process::user_id())
}

impl Listener {
    /// For a process that is no rank.
    pub fn at(address: &SockAddr) -> io::Result<Self> {
        Ok(Self {
            bound: Some((bind(address)?, None)),
            ..Self::default()
        })
    }

    pub fn is_open(&self) -> bool {
        self.bound.as_ref().is_some_and(|it| it.0.get().is_ok())
    }

    /// Listens under this identity from now on. If the system refuses, the next call tries again.
    pub fn listen_as(&mut self, identity: Identity) {
        let bound = self.bound.as_ref();
        if !bound.is_some_and(|(socket, known)| *known == Some(identity) && socket.get().is_ok()) {
            let socket = Address::new(identity)
                .to_socket_address()
                .and_then(|it| bind(&it));
            self.bound = socket.ok().map(|socket| (socket, Some(identity)));
        }
    }

    /// Gives the requests that have come. Each needs a [`Listener::reply`].
    pub fn advance(&mut self, poll: &Poll) -> Vec<(ClientId, Request)> {
        let (now, patience) = (Instant::now(), self.patience());
        self.paused_until.take_if(|end| now >= *end);
        self.accept(poll, now);
        let mut requests = Vec::new();
        self.clients.retain_mut(|client| {
            let is_ready = poll.is_ready(client.socket.number());
            let goes_on = !is_ready || client.advance(&mut requests).is_some();
            goes_on && client.due(patience) > Deadline::At(now)
        });
        requests
    }

    fn accept(&mut self, poll: &Poll, now: Instant) {
        let Some((listener, _)) = self
            .bound
            .as_ref()
            .filter(|it| poll.is_ready(it.0.number()))
        else {
            return;
        };
        self.paused_until = Some(now + PAUSE_AFTER_STRANGERS);
        for _ in self.clients.len()..CLIENT_LIMIT {
            match accept(listener) {
                Ok(socket) if may_ask(&socket) => {
                    self.paused_until = Some(now + PAUSE_AFTER_ACCEPTING);
                    self.accepted += 1;
                    self.clients.push(Client {
                        id: ClientId(self.accepted),
                        socket,
                        stage: Stage::Asking,
                        since: now,
                    });
                }
                Ok(_stranger) => {}
                Err(why) if why.kind() == ErrorKind::WouldBlock => return,
                Err(_) => return self.paused_until = Some(now + PAUSE_AFTER_TROUBLE),
            }
        }
    }

    /// The clients share the bytes.
    pub fn reply(&mut self, ids: &[ClientId], reply: &protocol::Reply) {
        let bytes = Arc::<[u8]>::from(protocol::encode(reply));
        for client in self.clients.iter_mut().filter(|it| ids.contains(&it.id)) {
            (client.stage, client.since) = (Stage::Reading(bytes.clone(), 0), Instant::now());
        }
    }

    fn patience(&self) -> Duration {
        match self.clients.len() {
            ..CLIENT_LIMIT => CLIENT_PATIENCE,
            _ => PATIENCE_IN_A_CROWD,
        }
    }

    /// Adds the descriptors to wait for, and gives the time by which to call `advance` anyway.
    pub fn watch(&self, poll: &mut Poll) -> Deadline {
        if let Some((listener, _)) = &self.bound
            && self.paused_until.is_none()
            && self.clients.len() < CLIENT_LIMIT
        {
            poll.watch(listener.number(), false);
        }
        for client in &self.clients {
            match client.stage {
                Stage::Asking => poll.watch(client.socket.number(), false),
                Stage::Waiting => {}
                Stage::Reading(..) => poll.watch(client.socket.number(), true),
            }
        }
        let ends = self.clients.iter().map(|it| it.due(self.patience()));
        let pause = self.paused_until.map_or(Deadline::Never, Deadline::At);
        ends.fold(pause, Deadline::min)
    }
}

impl Drop for Client {
    /// A child that was forked meanwhile has the socket too, so closing alone would not end it.
    fn drop(&mut self) {
        let _ = self.socket.get().map(|it| it.shutdown(Shutdown::Both));
    }
}

impl Client {
    fn due(&self, patience: Duration) -> Deadline {
        Deadline::At(self.since).plus(match self.stage {
            Stage::Waiting => CLIENT_PATIENCE,
            _ => patience,
        })
    }

    /// `None` once it has its reply, or has done anything but follow the protocol.
    fn advance(&mut self, requests: &mut Vec<(ClientId, Request)>) -> Option<()> {
        let mut socket = self.socket.get().ok()?;
        let mut buffer = [0; REQUEST_LIMIT];
        let heard = match socket.read(&mut buffer) {
            Err(why) if why.kind() == ErrorKind::WouldBlock => None,
            read => Some(&buffer[..read.ok()?]),
        };
        match (&mut self.stage, heard) {
            (Stage::Asking, Some(bytes)) => {
                requests.push((self.id, protocol::decode(bytes)?));
                (self.stage, self.since) = (Stage::Waiting, Instant::now());
            }
            (_, Some(_)) => return None,
            (Stage::Reading(bytes, sent), None) => {
                *sent += match peer::send(socket, &bytes[*sent..]) {
                    Err(why) if why.kind() == ErrorKind::WouldBlock => 0,
                    count => count.ok()?,
                };
                return (*sent < bytes.len()).then_some(());
            }
            (_, None) => {}
        }
        Some(())
    }
}
