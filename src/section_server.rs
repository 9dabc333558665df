//! Lets separate guarded jobs under one launcher wait for each other's protected sections.
//!
//! The launcher kills them all when one aborts, and they share no lifeline. So each rank answers one
//! question over UDP: for how long after a failure may the sections that are open here go on?
//! Asking needs its token, and changes nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::os::fork::Origin;
use crate::os::poll::{Poll, Waker};
use crate::os::unshared::Unshared;
use crate::os::{output, process, thread};
use crate::{Deadline, Error, Result, Status, guard, lifeline};

/// With its NUL, an address fits in a port name of any MPI.
const ADDRESS_LIMIT: usize = 255;
const STACK: usize = 256 << 10;
const ROUND: Duration = Duration::from_millis(50);
/// An answer counts for this many rounds, so that a lost datagram costs little.
const FRESH_ROUNDS: u32 = 4;
/// After this many with no answer, a rank is taken to have gone.
const SILENT_ROUNDS: u32 = 40;
/// After this many wrong tokens the server rests for a round, so a flood cannot take a core.
const WRONG_TOKENS: u32 = 256;

type Token = [u8; 16];

/// A question and its answer have one form: the token, then a limit in milliseconds, or 0.
type Message = [u8; 24];

struct Shared {
    token: Token,
    socket: Unshared<UdpSocket>,
    waker: Waker,
    is_stopping: AtomicBool,
    /// The thread that waits, or 0. Its sections must not count, or two that fail would never end.
    waiter: AtomicI64,
}

pub struct SectionServer {
    shared: Arc<Shared>,
    address: String,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    Error::new(Status::Unavailable, format!("cannot serve sections: {why}"))
}

fn bind(place: IpAddr) -> std::io::Result<Unshared<UdpSocket>> {
    let socket = Unshared::open(|| UdpSocket::bind((place, 0)))?;
    socket.get()?.set_nonblocking(true)?;
    Ok(socket)
}

fn message(token: &Token, limit: Duration) -> Vec<u8> {
    let milliseconds = u64::try_from(limit.as_millis()).unwrap_or(u64::MAX);
    [&token[..], &milliseconds.to_le_bytes()].concat()
}

/// The next datagram that has arrived, whatever it holds.
fn receive(socket: &Unshared<UdpSocket>) -> Option<(Token, Duration, SocketAddr)> {
    let mut bytes = Message::default();
    let (_, sender) = socket.get().ok()?.recv_from(&mut bytes).ok()?;
    let limit = Duration::from_millis(u64::from_le_bytes(*bytes.last_chunk()?));
    Some((*bytes.first_chunk()?, limit, sender))
}

impl SectionServer {
    /// `interfaces` is as for the lifeline.
    pub fn start(interfaces: &[String]) -> Result<Self> {
        let mut hosts = lifeline::addresses(interfaces)?;
        let first = hosts.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into());
        hosts.retain(|&host| host != first && host.is_ipv4() == first.is_ipv4());
        let socket = bind(match first {
            _ if hosts.is_empty() => first,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
        let socket = socket.map_err(unavailable)?;
        let local = socket.get().and_then(UdpSocket::local_addr);
        let port = local.map_err(unavailable)?.port();
        let mut token = Token::default();
        getrandom::fill(&mut token).map_err(unavailable)?;

        let mut address = format!("{:x}", u128::from_le_bytes(token));
        for host in [first].into_iter().chain(hosts) {
            let place = format!(",{}", SocketAddr::new(host, port));
            if address.len() + place.len() <= ADDRESS_LIMIT {
                address += &place;
            }
        }
        let shared = Arc::new(Shared {
            token,
            socket,
            waker: Waker::new().map_err(unavailable)?,
            is_stopping: AtomicBool::new(false),
            waiter: AtomicI64::new(0),
        });
        let served = Arc::clone(&shared);
        Ok(Self {
            thread: Some(thread::spawn("unhang-sections", STACK, move || {
                served.serve()
            })?),
            shared,
            address,
            origin: Origin::current(),
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Waits until neither those servers nor the guarded job has a section open, bar the caller's.
    /// One that needs other ranks does not count, nor one whose limit has passed since the failure.
    pub fn wait(&self, addresses: &[String]) -> Result<()> {
        self.origin.check()?;
        let mut peers: Vec<_> =
            (addresses.iter().map(|address| Peer::parse(address))).collect::<Result<_>>()?;
        peers.sort_by_key(|peer| peer.token);
        let families = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let sockets = families.map(|family| bind(family).ok());
        let mut has_said_why = false;
        let failed = guard::failing_since().unwrap_or_else(Instant::now);
        self.shared.waiter.store(process::thread_id(), SeqCst);
        while !peers.is_empty() {
            ask(&mut peers, &sockets);
            peers.retain(|peer| peer.silent_rounds < SILENT_ROUNDS);
            let waited = failed.elapsed();
            if peers.iter().any(|peer| peer.limit > Some(waited)) && !has_said_why {
                output::warn("the abort waits for a protected section in another group of ranks");
                has_said_why = true;
            }
            // Our own ranks come into it, as the others may open a section while we wait for ours.
            let is_ours_open = self.shared.limit() > waited || guard::is_held_by_another_rank();
            if peers.iter().all(|peer| peer.is_clear(waited)) && !is_ours_open {
                break;
            }
        }
        self.shared.waiter.store(0, SeqCst);
        Ok(())
    }
}

impl Drop for SectionServer {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.origin.is_inherited() {
            return std::mem::forget(thread);
        }
        self.shared.is_stopping.store(true, SeqCst);
        self.shared.waker.wake();
        drop(thread.map(JoinHandle::join));
    }
}

impl Shared {
    fn limit(&self) -> Duration {
        let waiter = Some(self.waiter.load(SeqCst)).filter(|&thread| thread != 0);
        guard::longest_section_beside(waiter).unwrap_or_default()
    }

    fn serve(&self) {
        let (mut poll, mut wrong_tokens) = (Poll::default(), 0);
        while self.waker.reset() && self.socket.get().is_ok() && !self.is_stopping.load(SeqCst) {
            if let Some((token, _, sender)) = receive(&self.socket) {
                if token != self.token {
                    wrong_tokens = (wrong_tokens + 1) % WRONG_TOKENS;
                    if wrong_tokens == 0 {
                        std::thread::sleep(ROUND);
                    }
                } else if let Ok(socket) = self.socket.get() {
                    let _ = socket.send_to(&message(&token, self.limit()), sender);
                }
                continue;
            }
            poll.clear();
            poll.watch(self.socket.number(), false);
            poll.watch(self.waker.fd(), false);
            // Not for ever: a program that closes our descriptors takes the waker too.
            poll.wait(Deadline::after(Duration::from_secs(1)));
        }
    }
}

struct Peer {
    token: Token,
    places: Vec<SocketAddr>,
    /// Its last answer.
    limit: Option<Duration>,
    silent_rounds: u32,
}

impl Peer {
    fn parse(address: &str) -> Result<Self> {
        let parsed = address.split_once(',').and_then(|(token, places)| {
            Some(Self {
                token: u128::from_str_radix(token, 16).ok()?.to_le_bytes(),
                places: (places.split(',').map(|place| place.parse().ok()))
                    .collect::<Option<_>>()?,
                limit: None,
                silent_rounds: 0,
            })
        });
        parsed.ok_or_else(|| Error::invalid("an address is not one that a section server gave"))
    }

    fn is_clear(&self, waited: Duration) -> bool {
        self.limit.is_some_and(|limit| limit <= waited) && self.silent_rounds < FRESH_ROUNDS
    }
}

/// One round of questions.
fn ask(peers: &mut [Peer], sockets: &[Option<Unshared<UdpSocket>>; 2]) {
    let read_answers = |peers: &mut [Peer]| {
        for socket in sockets.iter().flatten() {
            while let Some((token, limit, _)) = receive(socket) {
                if let Ok(index) = peers.binary_search_by_key(&token, |peer| peer.token) {
                    (peers[index].limit, peers[index].silent_rounds) = (Some(limit), 0);
                }
            }
        }
    };
    for index in 0..peers.len() {
        let peer = &mut peers[index];
        peer.silent_rounds += 1;
        for place in &peer.places {
            if let Some(Ok(socket)) = sockets[usize::from(place.is_ipv6())]
                .as_ref()
                .map(Unshared::get)
            {
                let _ = socket.send_to(&message(&peer.token, Duration::ZERO), place);
            }
        }
        // Or the answers of a large job would overflow the socket.
        read_answers(peers);
    }
    std::thread::sleep(ROUND);
    read_answers(peers);
}
