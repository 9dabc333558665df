//! TCP as the lifeline sees it: each connection keeps its order, and nothing else does.
//!
//! A host's kernel accepts and buffers whether or not its process runs. A closed socket answers
//! data with a reset, a partition holds packets back, and a long one ends the connections across it.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::Result;
use crate::lifeline::transport::{Break, Listener, Listening, NetworkOptions, Stream, Transport};
use crate::lifeline::wire::{RankSet, Secret};
use crate::os::poll::Poll;
use crate::sync::plain::lock;

/// How many bytes a connection holds before a write blocks.
const WINDOW: usize = 256 << 10;

/// What has been sent so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub connections: u64,
    pub bytes: u64,
    pub lookups: u64,
}

pub enum Packet {
    Open(u16),
    Opened,
    Data(Vec<u8>),
    Close,
    Fail(ErrorKind),
}

pub enum Event {
    /// A packet for that socket.
    Arrival(usize, Packet),
    /// That host's process has something to see.
    Wake(u32),
    Turn(u32),
    /// A lookup by that host of that rank's card.
    Lookup(u32, u32),
    /// The partition that began then has lasted too long.
    Outage(Duration),
}

/// One end of a connection. The other is its neighbour in the table: `index ^ 1`.
#[derive(Default)]
struct Socket {
    host: u32,
    is_open: bool,
    is_connected: bool,
    unread: Vec<u8>,
    /// The bytes on their way here, and those unread.
    queued: usize,
    has_ended: bool,
    error: Option<ErrorKind>,
    last_arrival: Duration,
    silence: Duration,
}

pub struct Network {
    pub now: Duration,
    pub epoch: Instant,
    pub random: fastrand::Rng,
    /// A packet takes from a quarter of this to all of it.
    pub delay: Duration,
    pub traffic: Traffic,
    events: BTreeMap<(u64, u64), Event>,
    events_made: u64,
    sockets: Vec<Socket>,
    /// The connections that wait at each listener.
    listeners: BTreeMap<(u32, u16), Vec<usize>>,
    /// The hosts on one side, and since when.
    partition: Option<(RankSet, Duration)>,
    held: Vec<(usize, Packet)>,
    ports_used: u16,
}

pub type Shared = Arc<Mutex<Network>>;

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            epoch: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            delay: Duration::from_micros(400),
            traffic: Traffic::default(),
            events: BTreeMap::new(),
            events_made: 0,
            sockets: Vec::new(),
            listeners: BTreeMap::new(),
            partition: None,
            held: Vec::new(),
            ports_used: 0,
        }
    }

    pub fn schedule(&mut self, at: Duration, event: Event) {
        self.events_made += 1;
        self.events.insert(
            (at.max(self.now).as_nanos() as u64, self.events_made),
            event,
        );
    }

    /// Moves the clock to the next event, or to `limit` if that comes first.
    pub fn next_event(&mut self, limit: Duration) -> Option<Event> {
        let next = self
            .events
            .first_entry()
            .filter(|next| u128::from(next.key().0) <= limit.as_nanos());
        self.now = next
            .as_ref()
            .map_or(limit, |next| Duration::from_nanos(next.key().0));
        Some(next?.remove())
    }

    pub fn one_way(&mut self) -> Duration {
        let longest = self.delay.as_nanos() as u64;
        Duration::from_nanos(self.random.u64(longest / 4..=longest))
    }

    fn send(&mut self, to: usize, packet: Packet) {
        let at = (self.now + self.one_way()).max(self.sockets[to].last_arrival);
        self.sockets[to].last_arrival = at;
        self.schedule(at, Event::Arrival(to, packet));
    }

    fn is_cut(&self, socket: usize) -> bool {
        let [here, there] = [socket, socket ^ 1].map(|end| self.sockets[end].host);
        self.partition
            .as_ref()
            .is_some_and(|(side, _)| side.contains(here) != side.contains(there))
    }

    /// Delivers a packet, and gives the host whose process it wakes.
    pub fn deliver(&mut self, to: usize, packet: Packet) -> Option<u32> {
        if self.is_cut(to) {
            self.held.push((to, packet));
            return None;
        }
        let socket = &mut self.sockets[to];
        let host = socket.host;
        match packet {
            Packet::Open(port) => {
                let Some(waiting) = self.listeners.get_mut(&(host, port)) else {
                    self.send(to ^ 1, Packet::Fail(ErrorKind::ConnectionRefused));
                    return None;
                };
                waiting.push(to);
                (socket.is_open, socket.is_connected) = (true, true);
                self.send(to ^ 1, Packet::Opened);
            }
            Packet::Data(_) if !socket.is_open => {
                self.send(to ^ 1, Packet::Fail(ErrorKind::ConnectionReset));
                return None;
            }
            _ if !socket.is_open || socket.error.is_some() => return None,
            Packet::Opened => socket.is_connected = true,
            Packet::Data(bytes) => socket.unread.extend_from_slice(&bytes),
            Packet::Close => socket.has_ended = true,
            Packet::Fail(why) => socket.error = Some(why),
        }
        Some(host)
    }

    pub fn partition(&mut self, side: RankSet, unreachable: Duration) {
        self.heal();
        self.partition = Some((side, self.now));
        self.schedule(self.now + unreachable, Event::Outage(self.now));
    }

    pub fn heal(&mut self) {
        self.partition = None;
        // Ahead of all that is still on its way, to keep each connection's order.
        for (to, packet) in std::mem::take(&mut self.held) {
            if let Some(host) = self.deliver(to, packet) {
                self.schedule(self.now, Event::Wake(host));
            }
        }
    }

    /// Ends the connections across the partition that began then, if it still stands.
    pub fn time_out(&mut self, began: Duration) {
        if self
            .partition
            .as_ref()
            .is_some_and(|(_, since)| *since == began)
        {
            self.held.clear();
            for socket in 0..self.sockets.len() {
                if self.is_cut(socket) && self.sockets[socket].is_connected {
                    self.sockets[socket].silence = self.now - began;
                    self.fail(socket, ErrorKind::TimedOut);
                }
            }
        }
    }

    /// Resets every connection of a host. What is on its way is lost.
    pub fn reset(&mut self, host: u32) {
        for socket in 0..self.sockets.len() {
            if self.sockets[socket].host == host && self.sockets[socket].is_open {
                self.fail(socket, ErrorKind::ConnectionReset);
                self.fail(socket ^ 1, ErrorKind::ConnectionReset);
            }
        }
    }

    pub fn close_behind_the_back(&mut self, host: u32) {
        for socket in 0..self.sockets.len() {
            if self.sockets[socket].host == host && self.sockets[socket].is_open {
                self.send(socket ^ 1, Packet::Close);
                self.fail(socket, ErrorKind::Other);
            }
        }
    }

    fn fail(&mut self, socket: usize, why: ErrorKind) {
        let socket = &mut self.sockets[socket];
        if socket.is_open {
            socket.error.get_or_insert(why);
            let host = socket.host;
            self.schedule(self.now, Event::Wake(host));
        }
    }

    fn close(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        socket.is_open = false;
        let was_all_read = std::mem::take(&mut socket.unread).is_empty();
        if socket.error.is_none() {
            let packet = if was_all_read {
                Packet::Close
            } else {
                Packet::Fail(ErrorKind::ConnectionReset)
            };
            self.send(index ^ 1, packet);
        }
    }
}

/// The network as one host sees it.
pub struct Host(pub Shared, pub u32);

fn address_of(host: u32) -> IpAddr {
    Ipv4Addr::from_bits(host).into()
}

impl Transport for Host {
    fn now(&self) -> Instant {
        let network = lock(&self.0);
        network.epoch + network.now
    }

    fn random(&self) -> Result<Secret> {
        let random = &mut lock(&self.0).random;
        Ok(Secret([random.u64(..), random.u64(..)]))
    }

    fn listen(&self, _: &NetworkOptions, _: u32) -> Result<Listening> {
        let mut network = lock(&self.0);
        network.ports_used = network.ports_used.wrapping_add(1);
        let (host, port) = (self.1, network.ports_used);
        network.listeners.insert((host, port), Vec::new());
        Ok(Listening {
            listener: Box::new(Port(self.0.clone(), (host, port))),
            host: format!("node{host}"),
            network: None,
            port,
            addresses: vec![address_of(host)],
        })
    }

    fn dial(&self, address: SocketAddr) -> Result<Box<dyn Stream>, Break> {
        let IpAddr::V4(peer) = address.ip() else {
            return Err(Break::Other);
        };
        let mut network = lock(&self.0);
        let index = network.sockets.len();
        network.sockets.push(Socket {
            host: self.1,
            is_open: true,
            ..Socket::default()
        });
        network.sockets.push(Socket {
            host: peer.to_bits(),
            ..Socket::default()
        });
        network.traffic.connections += 1;
        network.send(index ^ 1, Packet::Open(address.port()));
        Ok(Box::new(End(self.0.clone(), index, false)))
    }
}

struct Port(Shared, (u32, u16));

impl Listener for Port {
    fn watch(&self, _: &mut Poll) {}

    fn is_ready(&self, _: &Poll) -> bool {
        !lock(&self.0).listeners[&self.1].is_empty()
    }

    fn mend(&mut self) -> io::Result<bool> {
        Ok(false)
    }

    fn accept(&mut self) -> io::Result<(Box<dyn Stream>, IpAddr)> {
        let network = &mut *lock(&self.0);
        let waiting = network
            .listeners
            .get_mut(&self.1)
            .filter(|waiting| !waiting.is_empty());
        let waiting = waiting.ok_or(ErrorKind::WouldBlock)?;
        let index = waiting.remove(0);
        if !waiting.is_empty() {
            // The listener stays readable.
            network.schedule(network.now, Event::Wake(self.1.0));
        }
        Ok((
            Box::new(End(self.0.clone(), index, true)),
            address_of(network.sockets[index ^ 1].host),
        ))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let mut network = lock(&self.0);
        for index in network.listeners.remove(&self.1).unwrap_or_default() {
            network.sockets[index].is_open = false;
            network.send(index ^ 1, Packet::Fail(ErrorKind::ConnectionReset));
        }
    }
}

/// A socket, and whether its owner has seen it connect.
struct End(Shared, usize, bool);

impl Stream for End {
    fn watch(&self, _: &mut Poll, _: bool) {}

    fn is_ready(&self, _: &Poll) -> bool {
        let socket = &lock(&self.0).sockets[self.1];
        socket.is_connected != self.2
            || !socket.unread.is_empty()
            || socket.has_ended
            || socket.error.is_some()
    }

    fn is_connected(&mut self) -> Result<bool, Break> {
        let socket = &lock(&self.0).sockets[self.1];
        self.2 = socket.is_connected;
        socket
            .error
            .map_or(Ok(self.2), |why| Err(io::Error::from(why).into()))
    }

    fn read(&mut self, inbox: &mut Vec<u8>) -> io::Result<usize> {
        let network = &mut *lock(&self.0);
        let socket = &mut network.sockets[self.1];
        let count = socket.unread.len();
        if count == 0 && !socket.has_ended {
            return Err(socket.error.unwrap_or(ErrorKind::WouldBlock).into());
        }
        inbox.append(&mut std::mem::take(&mut socket.unread));
        let was_full = socket.queued == WINDOW;
        socket.queued -= count;
        if was_full {
            let (at, writer) = (
                network.now + network.one_way(),
                network.sockets[self.1 ^ 1].host,
            );
            network.schedule(at, Event::Wake(writer));
        }
        Ok(count)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut network = lock(&self.0);
        if let Some(why) = network.sockets[self.1].error {
            return Err(why.into());
        }
        let count = bytes.len().min(WINDOW - network.sockets[self.1 ^ 1].queued);
        if count == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        network.sockets[self.1 ^ 1].queued += count;
        network.traffic.bytes += count as u64;
        network.send(self.1 ^ 1, Packet::Data(bytes[..count].to_vec()));
        Ok(count)
    }

    fn keep_alive(&self, _: Duration) {}

    fn silence(&self) -> Duration {
        lock(&self.0).sockets[self.1].silence
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.0).close(self.1);
    }
}
