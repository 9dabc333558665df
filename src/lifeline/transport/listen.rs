//! Opens a rank's listening socket, and lists the addresses at which others may find it.
//!
//! Addresses come from the interfaces, never from the host's name, which may resolve to loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::lifeline::wire::ADDRESS_LIMIT;
use crate::os::unshared::Unshared;
use crate::{Error, Result, Status};

use super::handshake::SharedSecret;

/// Bridges and tunnels of container runtimes seldom lead to another host, so they are listed last.
const LOCAL_BRIDGES: [&str; 5] = ["docker", "br-", "virbr", "veth", "cni"];

#[derive(Clone, Debug)]
pub struct NetworkOptions {
    /// Names of interfaces, or the starts of names, or addresses. Empty means all.
    pub interfaces: Vec<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub fan_out: u32,
    pub unreachable: Duration,
    pub secret: Option<SharedSecret>,
}

impl Default for NetworkOptions {
    fn default() -> Self {
        Self {
            interfaces: Vec::new(),
            ports: None,
            fan_out: 32,
            unreachable: Duration::from_secs(60),
            secret: None,
        }
    }
}

pub struct Bound {
    pub socket: Unshared<Socket>,
    pub place: SocketAddr,
    pub addresses: Vec<IpAddr>,
    pub is_on_loopback: bool,
}

fn unavailable(why: String) -> Error {
    Error::new(Status::Unavailable, why)
}

pub fn listen(options: &NetworkOptions, rank: u32) -> Result<Bound> {
    let mut addresses = addresses(&options.interfaces)?;
    let places = match addresses[..] {
        [only] if !options.interfaces.is_empty() => vec![only],
        [first, ..] if addresses.iter().all(IpAddr::is_loopback) => vec![first],
        _ => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let mut ports: Vec<u16> = options.ports.clone().map_or(vec![0], Iterator::collect);
    // Ranks on one host start at different ports, rather than all race for the first.
    let first = rank as usize % ports.len().max(1);
    ports.rotate_left(first);
    let mut last_error = io::Error::from(io::ErrorKind::AddrInUse);
    for (&port, &place) in ports
        .iter()
        .flat_map(|port| places.iter().map(move |place| (port, place)))
    {
        match bind(SocketAddr::new(place, port)) {
            Ok((socket, port)) => {
                addresses.retain(|&address| {
                    if place.is_unspecified() {
                        place.is_ipv6() || address.is_ipv4()
                    } else {
                        address == place
                    }
                });
                let is_on_loopback =
                    place == Ipv4Addr::LOCALHOST || (place.is_unspecified() && has_ipv4_loopback());
                return Ok(Bound {
                    socket,
                    place: SocketAddr::new(place, port),
                    addresses,
                    is_on_loopback,
                });
            }
            Err(error) => last_error = error,
        }
    }
    let range = options
        .ports
        .as_ref()
        .map(|ports| format!(" on ports {}-{} (UNHANG_PORTS)", ports.start(), ports.end()));
    Err(unavailable(format!(
        "cannot listen{}: {last_error}",
        range.unwrap_or_default()
    )))
}

/// A host with only IPv6 may lack it.
fn has_ipv4_loopback() -> bool {
    addresses(&[Ipv4Addr::LOCALHOST.to_string()]).is_ok()
}

pub fn bind(address: SocketAddr) -> io::Result<(Unshared<Socket>, u16)> {
    let owner = Unshared::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
    let socket = owner.get()?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(address.port() != 0)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    // Accepted sockets inherit this, so that they do not keep the port from being bound again.
    socket.set_reuse_address(true)?;
    let port = socket
        .local_addr()?
        .as_socket()
        .map_or(0, |local| local.port());
    Ok((owner, port))
}

pub fn addresses(wanted: &[String]) -> Result<Vec<IpAddr>> {
    let all = if_addrs::get_if_addrs()
        .map_err(|why| unavailable(format!("cannot list the network interfaces: {why}")))?;
    let is_wanted = |interface: &&if_addrs::Interface| match wanted {
        [] => !interface.is_loopback(),
        _ => wanted
            .iter()
            .any(|name| interface.name.starts_with(name) || name.parse() == Ok(interface.ip())),
    };
    let needs_scope =
        |address| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let mut found: Vec<_> = all
        .iter()
        .filter(is_wanted)
        .filter(|interface| !needs_scope(interface.ip()))
        .collect();
    if found.is_empty() && !wanted.is_empty() {
        let mut names: Vec<_> = all
            .iter()
            .map(|interface| interface.name.as_str())
            .collect();
        names.sort_unstable();
        names.dedup();
        return Err(unavailable(format!(
            "no interface with an address matches {:?} (UNHANG_INTERFACE); this host has {}",
            wanted.join(","),
            names.join(", ")
        )));
    }
    found.sort_by_key(|interface| {
        (
            LOCAL_BRIDGES
                .iter()
                .any(|name| interface.name.starts_with(name)),
            interface.ip().is_ipv6(),
        )
    });
    Ok(found
        .iter()
        .map(|interface| interface.ip())
        .take(ADDRESS_LIMIT)
        .collect())
}
