//! Runs code that may hang or crash in a forked child. It is for a command, never for a job, whose
//! other threads may hold locks.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;

use super::poll::Poll;
use super::process;
use crate::Deadline;

const OUTPUT_LIMIT: usize = 64 << 10;

/// How the child ended, or `None` if it had to be killed, and all that it printed or `body` gave.
pub fn run(
    body: impl FnOnce() -> String,
    limit: Duration,
) -> io::Result<(Option<ExitStatus>, String)> {
    let ((mut reader, mut writer), nothing) = (io::pipe()?, std::fs::File::open("/dev/null")?);
    // SAFETY: the child runs `body` and ends, with no way back to the caller.
    let child = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {
            let sources = [nothing.as_raw_fd(), writer.as_raw_fd(), writer.as_raw_fd()];
            for (target, source) in (0..).zip(sources) {
                // SAFETY: dup2 checks both numbers.
                unsafe { libc::dup2(source, target) };
            }
            let said = catch_unwind(AssertUnwindSafe(|| writer.write_all(body().as_bytes())));
            process::exit_now(said.is_err().into())
        }
        child => child,
    };
    drop(writer);
    let (deadline, mut output, mut buffer) = (Deadline::after(limit), Vec::new(), [0; 4096]);
    let mut has_ended = false;
    while !has_ended && !deadline.has_passed() && output.len() < OUTPUT_LIMIT {
        let mut poll = Poll::default();
        poll.watch(reader.as_raw_fd(), false);
        poll.wait(deadline);
        if poll.is_ready(reader.as_raw_fd()) {
            let count = reader.read(&mut buffer).unwrap_or(0);
            output.extend(&buffer[..count]);
            has_ended = count == 0;
        }
    }
    let mut status = 0;
    // SAFETY: the child is ours, and has not been waited for. One that is stuck in a driver may
    // outlast even SIGKILL, so that one is not waited for.
    unsafe {
        while has_ended && libc::waitpid(child, &mut status, libc::WNOHANG) == 0 {
            has_ended = !deadline.has_passed();
            std::thread::sleep(Duration::from_millis(1));
        }
        if !has_ended {
            libc::kill(child, libc::SIGKILL);
        }
    }
    let output = String::from_utf8_lossy(&output).into_owned();
    Ok((has_ended.then(|| ExitStatus::from_raw(status)), output))
}
