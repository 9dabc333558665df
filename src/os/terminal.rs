//! What a progress bar needs to know of a descriptor.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// A terminal's columns and rows. Either is `None` where the terminal does not say.
pub fn size(fd: BorrowedFd) -> (Option<usize>, Option<usize>) {
    let mut size = libc::winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: this request fills a winsize, or fails and leaves it alone.
    unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
    let known = |count: u16| (count > 0).then_some(count.into());
    (known(size.ws_col), known(size.ws_row))
}

/// A close-on-exec copy of a descriptor, which stays good when the number is closed or reused.
pub fn duplicate(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: fcntl checks the number. Copies start at 3, so none poses as a closed standard stream.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and has no other owner.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Whether `why` says that a descriptor is not open.
pub fn is_closed(why: &io::Error) -> bool {
    why.raw_os_error() == Some(libc::EBADF)
}
