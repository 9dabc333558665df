//! A client of c10d's TCPStore that the store does not count among its workers. Every call has a
//! time limit, but for the system's own look-up of a name.
//!
//! PyTorch's own client would not do: the rank that fails may have no PyTorch, or hold the GIL, and
//! that client logs a stack trace for a server that is not there yet.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::os::fork::PerProcess;
use crate::os::peer;
use crate::os::unshared::Unshared;
use crate::sync::plain::lock;

const PATIENCE: Duration = Duration::from_secs(2);
const BETWEEN_LOOK_UPS: Duration = Duration::from_secs(3);
const MAGIC: u32 = 0x3C85_F7CE;
const VALUE_LIMIT: u64 = 16 << 20;

/// c10d's numbers. Integers travel in the host's byte order, and bytes follow their count.
#[derive(Clone, Copy)]
enum Query {
    Validate = 0,
    Set = 1,
    CompareSet = 2,
    Get = 3,
    Add = 4,
    Check = 5,
    Append = 9,
    Ping = 13,
}

/// The engine needs the same name server to start, so it is asked seldom.
#[derive(Clone)]
struct Resolved {
    master: (String, u16),
    addresses: Result<Vec<SocketAddr>, String>,
    at: Instant,
    has_answered: bool,
}

impl Resolved {
    fn now(master: &(String, u16)) -> Self {
        let addresses = master.to_socket_addrs().map(Vec::from_iter);
        Self {
            master: master.clone(),
            addresses: addresses.map_err(|why| why.to_string()),
            at: Instant::now(),
            has_answered: false,
        }
    }
}

pub struct Store(pub(super) Unshared<Socket>);

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

/// PyTorch's clients put a slash first, so theirs can read these keys.
fn key(name: &str) -> Vec<u8> {
    counted(format!("/{name}").as_bytes())
}

impl Store {
    /// Fails unless it is a store that answers there.
    pub fn connect(master: &(String, u16)) -> io::Result<Self> {
        static LAST: PerProcess<Mutex<Option<Resolved>>> = PerProcess::new();
        let last = lock(LAST.get()).clone();
        let is_good = |it: &Resolved| it.has_answered || it.at.elapsed() < BETWEEN_LOOK_UPS;
        let last = last.filter(|it| it.master == *master && is_good(it));
        let mut found = last.unwrap_or_else(|| Resolved::now(master));
        let mut result = Err(ErrorKind::AddrNotAvailable.into());
        match found.addresses.clone() {
            Err(why) => result = Err(io::Error::other(why)),
            Ok(addresses) => {
                for address in addresses {
                    result = result.or_else(|_| Self::at(address));
                }
            }
        }
        found.has_answered = result.is_ok();
        *lock(LAST.get()) = Some(found);
        result
    }

    fn at(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // The kernel may give this socket the master's own port, which must stay free to bind.
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let store = Self(Unshared::briefly(socket)?);
        store.0.get()?.connect_timeout(&address.into(), PATIENCE)?;
        let nonce = std::process::id().to_ne_bytes();
        store.send(Query::Validate, &[&MAGIC.to_ne_bytes()])?;
        store.send(Query::Ping, &[&nonce])?;
        match store.read() {
            Ok(echo) if echo == nonce => Ok(store),
            _ => Err(io::Error::other(
                "it takes the call, but does not answer as a store",
            )),
        }
    }

    fn send(&self, query: Query, parts: &[&[u8]]) -> io::Result<()> {
        let message = [vec![query as u8], parts.concat()].concat();
        let mut rest = &message[..];
        while !rest.is_empty() {
            rest = &rest[peer::send(self.0.get()?, rest)?..];
        }
        Ok(())
    }

    fn read<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.get()?.read_exact(&mut bytes).map(|()| bytes)
    }

    fn read_value(&self) -> io::Result<Vec<u8>> {
        let length = u64::from_ne_bytes(self.read()?);
        if length > VALUE_LIMIT {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut value = vec![0; length as usize];
        self.0.get()?.read_exact(&mut value).map(|()| value)
    }

    /// It has no answer, so only a later call proves that it is done.
    pub fn set(&self, name: &str, value: &[u8]) -> io::Result<()> {
        self.send(Query::Set, &[&key(name), &counted(value)])
    }

    /// As [`Store::set`], but it adds to the value's end.
    pub fn append(&self, name: &str, value: &[u8]) -> io::Result<()> {
        self.send(Query::Append, &[&key(name), &counted(value)])
    }

    /// Whether the value was `old`, and so is `new` now.
    pub fn replace(&self, name: &str, old: &[u8], new: &[u8]) -> io::Result<bool> {
        self.send(
            Query::CompareSet,
            &[&key(name), &counted(old), &counted(new)],
        )?;
        Ok(self.read_value()? == new)
    }

    /// Gives the counter's new value.
    pub fn add(&self, name: &str, amount: i64) -> io::Result<i64> {
        self.send(Query::Add, &[&key(name), &amount.to_ne_bytes()])?;
        self.read().map(i64::from_ne_bytes)
    }

    /// Empty if there is no such key.
    pub fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        const READY: [u8; 1] = [0];
        self.send(Query::Check, &[&1u64.to_ne_bytes(), &key(name)])?;
        if self.read()? != READY {
            return Ok(Vec::new());
        }
        self.send(Query::Get, &[&key(name)])?;
        self.read_value()
    }
}
