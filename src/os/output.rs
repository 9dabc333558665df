//! Writes to a descriptor with no stdio lock, no SIGPIPE and no wait for room past a deadline.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::time::Duration;

use super::thread::BlockedSignals;
use crate::Deadline;

pub const STDERR: RawFd = libc::STDERR_FILENO;

/// Prints `unhang: MESSAGE` on stderr, or gives up within a second.
pub fn warn(message: &str) {
    let line = format!("unhang: {}\n", crate::text::lines(message));
    let _ = write(
        STDERR,
        line.as_bytes(),
        Deadline::after(Duration::from_secs(1)),
    );
}

/// Writes all of `bytes`. Up to 4 KiB go in one piece, so ranks that share a pipe do not mix lines.
pub fn write(fd: RawFd, mut bytes: &[u8], deadline: Deadline) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = wait_for_room(fd, deadline)
            .and_then(|()| write_quietly(fd, &bytes[..bytes.len().min(libc::PIPE_BUF)]));
        match written {
            Ok(count) => bytes = &bytes[count..],
            Err(why)
                if matches!(
                    why.kind(),
                    io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                ) && !deadline.has_passed() => {}
            Err(why) => return Err(why),
        }
    }
    Ok(())
}

/// Whether `fd` is a pipe whose reader has yet to take something.
pub fn has_unread(fd: RawFd) -> bool {
    let (mut found, mut count) = (MaybeUninit::<libc::stat>::uninit(), 0 as libc::c_int);
    // SAFETY: both calls check the number, and fill their argument if they succeed.
    unsafe {
        libc::fstat(fd, found.as_mut_ptr()) == 0
            && found.assume_init().st_mode & libc::S_IFMT == libc::S_IFIFO
            && libc::ioctl(fd, libc::FIONREAD, &raw mut count) == 0
            && count > 0
    }
}

/// The time left as `poll` takes it, rounded up so that no wait ends early.
pub(super) fn poll_timeout(deadline: Deadline) -> i32 {
    let milliseconds = |left: Duration| {
        left.as_micros()
            .div_ceil(1000)
            .try_into()
            .unwrap_or(i32::MAX)
    };
    deadline.remaining().map_or(-1, milliseconds)
}

fn wait_for_room(fd: RawFd, deadline: Deadline) -> io::Result<()> {
    let mut watched = libc::pollfd {
        fd,
        events: libc::POLLOUT,
        revents: 0,
    };
    // SAFETY: one valid pollfd.
    match unsafe { libc::poll(&mut watched, 1, poll_timeout(deadline)) } {
        -1 => Err(io::Error::last_os_error()),
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}

fn write_quietly(fd: RawFd, bytes: &[u8]) -> io::Result<usize> {
    let blocked = BlockedSignals::asynchronous();
    // SAFETY: the pointer and the length describe `bytes`.
    let written = unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) };
    let result = usize::try_from(written).map_err(|_| io::Error::last_os_error());
    if result
        .as_ref()
        .is_err_and(|why| why.kind() == io::ErrorKind::BrokenPipe)
    {
        let mut pipe = MaybeUninit::uninit();
        let at_once = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: sigemptyset initialises the set. This takes the SIGPIPE that the write raised.
        unsafe {
            libc::sigemptyset(pipe.as_mut_ptr());
            libc::sigaddset(pipe.as_mut_ptr(), libc::SIGPIPE);
            libc::sigtimedwait(pipe.as_ptr(), std::ptr::null_mut(), &at_once);
        }
    }
    drop(blocked);
    result
}
