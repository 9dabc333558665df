//! Who is at the other end of a Unix socket, as the kernel vouches.

use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

pub struct Peer {
    pub user: u32,
    /// `None` if it is outside this process's pid namespace.
    pub pid: Option<u32>,
}

pub fn of(socket: &Socket) -> io::Result<Peer> {
    let mut found = libc::ucred {
        pid: 0,
        uid: u32::MAX,
        gid: u32::MAX,
    };
    let mut length = size_of_val(&found) as libc::socklen_t;
    let (fd, place) = (socket.as_raw_fd(), (&raw mut found).cast());
    // SAFETY: the pointer and the length describe `found`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut length) } {
        0 => Ok(Peer {
            user: found.uid,
            pid: u32::try_from(found.pid).ok().filter(|&pid| pid != 0),
        }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sends what fits, and raises no SIGPIPE.
pub fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}
