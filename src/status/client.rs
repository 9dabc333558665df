//! Asks one process over its socket, after making sure whose that is. Every wait has a deadline.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::address::{Address, Identity};
use super::processes;
use super::protocol::{self, REPLY_LIMIT, Reply, Request};
use crate::Deadline;
use crate::os::peer;
use crate::os::unshared::Unshared;

/// A process on this host that listens.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    address: Address,
    /// `None` if it is outside this pid namespace.
    pub pid: Option<u32>,
}

/// A request that has been sent.
pub struct Call(Unshared<Socket>);

fn dial(address: &SockAddr) -> io::Result<(Unshared<Socket>, peer::Peer)> {
    let socket = Unshared::briefly(Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?)?;
    socket.get()?.connect(address)?;
    let peer = peer::of(socket.get()?)?;
    Ok((socket, peer))
}

fn connect(address: Address) -> io::Result<(Unshared<Socket>, Option<u32>)> {
    match dial(&address.to_socket_address()?)? {
        (socket, peer) if peer.user == address.user => Ok((socket, peer.pid)),
        _ => Err(ErrorKind::PermissionDenied.into()),
    }
}

impl Process {
    /// `None` if nobody listens there, or not the user that the name claims.
    pub fn at(address: Address) -> Option<Self> {
        let pid = match connect(address) {
            Ok((_, pid)) => pid,
            // Earlier calls have filled the backlog of a process that is stopped.
            Err(why) if why.kind() == ErrorKind::WouldBlock => {
                let is_theirs = processes::user(address.pid) == Some(address.user);
                let inodes = address.inodes();
                let has_it = |&inode: &u64| processes::has_socket(address.pid, inode);
                let is_its = !inodes.is_empty() && inodes.iter().all(has_it);
                Some((is_theirs && is_its).then_some(address.pid)?)
            }
            Err(_) => return None,
        };
        Some(Self { address, pid })
    }

    pub fn identity(&self) -> Identity {
        self.address.identity
    }

    pub fn halt(&self) -> Option<String> {
        processes::halt(self.pid?)
    }

    pub fn call(&self, request: Request) -> io::Result<Call> {
        Call::send(connect(self.address)?.0, request)
    }
}

impl Call {
    fn send(socket: Unshared<Socket>, request: Request) -> io::Result<Self> {
        peer::send(socket.get()?, &protocol::encode(&request))?;
        socket.get()?.set_nonblocking(false)?;
        Ok(Self(socket))
    }

    /// Fails unless it is the process `pid` that listens there.
    pub fn to_worker(pid: u32, address: &SockAddr, request: Request) -> io::Result<Self> {
        match dial(address)? {
            (socket, peer) if peer.pid == Some(pid) => Self::send(socket, request),
            _ => Err(ErrorKind::PermissionDenied.into()),
        }
    }

    /// `WouldBlock` if the time ran out.
    pub fn reply(self, deadline: Deadline) -> io::Result<Reply> {
        let (mut bytes, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        while bytes.len() < REPLY_LIMIT {
            let mut socket = self.0.get()?;
            // Zero would mean no limit, and what has come already is still to be read.
            let left = deadline.remaining();
            socket.set_read_timeout(left.map(|left| left.max(Duration::from_millis(20))))?;
            match socket.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => bytes.extend(&buffer[..count]),
                Err(why) if why.kind() != ErrorKind::Interrupted => return Err(why),
                Err(_) if deadline.has_passed() => return Err(ErrorKind::WouldBlock.into()),
                Err(_) => {}
            }
        }
        protocol::decode(&bytes).ok_or(ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "it starts a process")]
    fn a_full_backlog_is_believed_only_of_the_process_that_has_the_socket() {
        let mut other = Command::new("sh")
            .args(["-c", "printf unhang-guard >/proc/$$/comm; echo; read line"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        other.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        for (pid, is_believed) in [(other.id(), false), (std::process::id(), true)] {
            let mut address = Address::new(Identity {
                rank: 0,
                world_size: 1,
                launch: 0,
                run: 0,
            });
            address.pid = pid;
            let listener = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
            listener
                .bind(&address.to_socket_address().unwrap())
                .unwrap();
            listener.listen(0).unwrap();
            let _waiting: Vec<_> = std::iter::from_fn(|| connect(address).ok()).collect();
            assert_eq!(Process::at(address).is_some(), is_believed);
        }
        other.wait().unwrap();
    }
}
