//! Joins a thread under a deadline. A thread-local destructor is user code, and may never return.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use crate::Deadline;

/// A thread that has been neither joined nor detached.
pub struct Joinable(pub(super) libc::pthread_t);

// SAFETY: any thread may join another.
unsafe impl Send for Joinable {}

impl Joinable {
    pub fn new(handle: JoinHandle<()>) -> Self {
        Self(handle.into_pthread_t())
    }

    /// Waits until the thread is gone, or gives it back.
    pub fn join(self, deadline: Deadline) -> Result<(), Self> {
        loop {
            // The call knows only the wall clock, so it gets slices of the monotonic deadline.
            let slice = Duration::from_secs(1);
            let slice = deadline.remaining().map_or(slice, |left| left.min(slice));
            let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + slice;
            let end = libc::timespec {
                tv_sec: end.as_secs() as _,
                tv_nsec: end.subsec_nanos().into(),
            };
            // SAFETY: the thread is joinable, and `self` is its only handle.
            if unsafe { libc::pthread_timedjoin_np(self.0, std::ptr::null_mut(), &end) } == 0 {
                return Ok(());
            }
            if deadline.has_passed() {
                return Err(self);
            }
        }
    }
}
