//! Has the kernel kill a child when this process ends, however it ends.
//!
//! Both ends of a socket pair signal the child with SIGKILL when the other closes. Unlike
//! `PR_SET_PDEATHSIG`, that follows the process and not a thread, and needs no help from the child.
//! The kernel holds the process itself, so a reused pid is never hit.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::unshared::Unshared;

const F_SETSIG: i32 = 10;

/// Dropping it kills the child.
pub struct Tether {
    pid: i32,
    _ends: [Unshared<UnixStream>; 2],
}

impl Tether {
    pub fn new(pid: i32) -> io::Result<Self> {
        let ends: [Unshared<UnixStream>; 2] =
            Unshared::open_many(|| UnixStream::pair().map(Into::into))?;
        for (command, value) in [
            (libc::F_SETOWN, pid),
            (F_SETSIG, libc::SIGKILL),
            (libc::F_SETFL, libc::O_ASYNC),
        ] {
            for end in &ends {
                // SAFETY: each of these commands takes an int.
                if unsafe { libc::fcntl(end.get()?.as_raw_fd(), command, value) } == -1 {
                    return Err(io::Error::last_os_error());
                }
            }
        }
        Ok(Self { pid, _ends: ends })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }
}

/// Whether this child of ours still runs, or `None` if it is no child of ours. It reaps nothing.
pub fn child_is_running(pid: i32) -> Option<bool> {
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: `info` is valid when zeroed, and waitid leaves its pid zero for a child that runs.
    unsafe {
        let is_child =
            libc::waitid(libc::P_PID, pid as libc::id_t, info.as_mut_ptr(), options) == 0;
        is_child.then(|| info.assume_init().si_pid() == 0)
    }
}
