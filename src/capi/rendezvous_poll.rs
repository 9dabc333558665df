//! Lends the trainer's thread to a rendezvous that no other thread may advance, as MPI's is.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::context::unhang_context_fn;
use crate::os::fork::Origin;
use crate::{Deadline, Result, Status};

/// cbindgen:ignore
type Poll = (unsafe extern "C" fn(*mut c_void), *mut c_void, Origin);

/// cbindgen:ignore
const INTERVAL: Duration = Duration::from_millis(20);

thread_local!(static POLL: Cell<Option<Poll>> = const { Cell::new(None) });

/// Spares a step the thread-local. Relaxed: a thread needs to see only its own change.
///
/// cbindgen:ignore
static POLLING_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Has this thread call `poll(context)` at each step, before it opens a section, and while it waits
/// for the lifeline. It is for a rendezvous that is still under way when `publish` returns.
///
/// NULL ends that, also from inside `poll`. Until then, `poll` and `context` must stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_set_rendezvous_poll(poll: unhang_context_fn, context: *mut c_void) {
    let before = POLL.replace(poll.map(|poll| (poll, context, Origin::current())));
    POLLING_THREADS.fetch_add(poll.is_some().into(), Relaxed);
    POLLING_THREADS.fetch_sub(before.is_some().into(), Relaxed);
}

/// Polls, and tells whether this thread had anything to poll.
#[inline]
pub(super) fn run() -> bool {
    POLLING_THREADS.load(Relaxed) != 0 && run_own()
}

#[cold]
fn run_own() -> bool {
    let poll = POLL.get().filter(|(.., origin)| !origin.is_inherited());
    // SAFETY: the caller gave this function for this context, and has not taken it back.
    poll.inspect(|(poll, context, _)| unsafe { poll(*context) })
        .is_some()
}

/// Makes a wait in slices, for as long as there is something to poll between them.
pub(super) fn during(timeout: Duration, wait: impl Fn(Deadline) -> Result<()>) -> Result<()> {
    let start = Instant::now();
    let left = || timeout.saturating_sub(start.elapsed());
    while run() && left() > INTERVAL {
        match wait(Deadline::after(INTERVAL)) {
            Err(error) if error.status() == Status::Timeout => {}
            ended => return ended,
        }
    }
    wait(Deadline::after(left()))
}
