//! Waits for descriptors. `poll` keeps no kernel object that a forked child would share.

#![allow(missing_docs, reason = "public only for the lifeline's benchmark")]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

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
pub struct Waker(Unshared<File>);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Unshared::open(|| {
            // SAFETY: a new descriptor, which the file then owns.
            match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
                -1 => Err(io::Error::last_os_error()),
                // SAFETY: as above.
                fd => Ok(unsafe { File::from_raw_fd(fd) }),
            }
        })
        .map(Self)
    }

    pub fn wake(&self) {
        let _ = (&*self.0).write(&1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = (&*self.0).read(&mut [0; 8]);
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
