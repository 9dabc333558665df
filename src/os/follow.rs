//! Ends this process when another one ends, which need not be its parent.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use super::poll::Poll;
use super::unshared::Unshared;
use super::{process, thread};
use crate::{Deadline, Result};

/// Far more than it needs, as a thread's stack also holds every library's thread-locals.
const STACK: usize = 2 << 20;
/// Only where there is no pidfd, as before Linux 5.3.
const LOOK_EVERY: Duration = Duration::from_millis(200);

pub fn exit_with(pid: i32) -> Result<()> {
    let follow = move || {
        while !has_ended(pid) {}
        process::exit_now(1);
    };
    thread::spawn("unhang-follow", STACK, follow).map(drop)
}

/// Waits for a while, or until it has.
fn has_ended(pid: i32) -> bool {
    let Ok(process) = Unshared::open(|| open(pid)) else {
        std::thread::sleep(LOOK_EVERY);
        // SAFETY: signal 0 is never sent.
        let has_failed = unsafe { libc::kill(pid, 0) } == -1;
        return has_failed && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
    };
    let mut poll = Poll::default();
    poll.watch(process.number(), false);
    poll.wait(Deadline::Never);
    poll.is_ready(process.number()) && process.get().is_ok()
}

fn open(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes two numbers, and gives a new descriptor that has no other owner.
    unsafe {
        match libc::syscall(libc::SYS_pidfd_open, pid, 0) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as RawFd)),
        }
    }
}
