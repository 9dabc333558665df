//! Waits for descriptors. `poll` keeps no kernel object that a forked child would share.

#![allow(missing_docs, reason = "public only for the lifeline's benchmark")]

use std::io::{self, Read};
use std::os::fd::RawFd;

use socket2::{Domain, Socket, Type};

use super::output::poll_timeout;
use super::unshared::Unshared;
use crate::Deadline;

/// The descriptors of one wait and, after it, those that are ready.
#[derive(Default)]
pub struct Poll(Vec<libc::pollfd>);

impl Poll {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn watch(&mut self, fd: RawFd, for_writing_too: bool) {
        let events = if for_writing_too {
            libc::POLLIN | libc::POLLOUT
        } else {
            libc::POLLIN
        };
        self.0.push(libc::pollfd {
            fd,
            events,
            revents: 0,
        });
    }

    /// An error leaves nothing ready, and the caller comes round again.
    pub fn wait(&mut self, deadline: Deadline) {
        // SAFETY: the pointer and the length describe the vector.
        unsafe {
            libc::poll(
                self.0.as_mut_ptr(),
                self.0.len() as libc::nfds_t,
                poll_timeout(deadline),
            )
        };
        self.0.retain(|watched| watched.revents != 0);
    }

    pub fn is_ready(&self, fd: RawFd) -> bool {
        self.0.iter().any(|watched| watched.fd == fd)
    }
}

/// Ends another thread's [`Poll::wait`].
pub struct Waker([Unshared<Socket>; 2]);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Unshared::open_many(|| {
            Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).map(Into::into)
        })
        .map(Self)
    }

    /// Async-signal-safe.
    pub fn wake(&self) {
        if let Ok(sender) = self.0[0].get() {
            let _ = sender.send_with_flags(&[1], libc::MSG_NOSIGNAL);
        }
    }

    /// Forgets the calls so far. False if the program has closed it, so that it wakes nobody.
    pub fn reset(&self) -> bool {
        let Ok(mut receiver) = self.0[0].get().and(self.0[1].get()) else {
            return false;
        };
        let mut calls = [0; 256];
        while receiver
            .read(&mut calls)
            .is_ok_and(|read| read == calls.len())
        {}
        true
    }

    pub fn fd(&self) -> RawFd {
        self.0[1].number()
    }
}
