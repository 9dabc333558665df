//! What the kernel knows of a TCP connection.

use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

pub const NO_SIGPIPE: i32 = libc::MSG_NOSIGNAL;

/// Whether a non-blocking connect is merely under way.
pub fn is_in_progress(error: &std::io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINPROGRESS)
}

/// How long ago the peer's kernel last acknowledged anything, keepalives included.
pub fn silence(socket: &impl AsRawFd) -> Duration {
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the length is that of `info`, which is valid when zeroed.
    let info = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut length,
        );
        info.assume_init()
    };
    Duration::from_millis(info.tcpi_last_ack_recv.into())
}
