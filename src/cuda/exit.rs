//! Keeps the feed's calls out of the driver while the driver's exit handlers take it apart.
//! Whatever has not been freed by then goes with the process.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::os::fork::PerProcess;
use crate::registry::exit::EXITING;
use crate::{Deadline, Result};

/// A free waits for every running kernel, and one that never ends must not hold up the exit.
const PATIENCE: Duration = Duration::from_secs(1);

// SeqCst: each side writes its own field and then reads the other's, and one of them must see it.
#[derive(Default)]
struct DriverCalls {
    is_watching: AtomicBool,
    closed: AtomicBool,
    inside: AtomicUsize,
}

static DRIVER_CALLS: PerProcess<DriverCalls> = PerProcess::new();

/// Call it once a context exists: exit handlers run in reverse, so this one precedes the driver's.
pub(super) fn watch() {
    if !DRIVER_CALLS.get().is_watching.swap(true, SeqCst) {
        crate::os::at_exit::register(refuse_calls);
    }
}

extern "C" fn refuse_calls() {
    let calls = DRIVER_CALLS.get();
    calls.closed.store(true, SeqCst);
    let deadline = Deadline::after(PATIENCE);
    while calls.inside.load(SeqCst) > 0 && !deadline.has_passed() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Holds up the exit, briefly, while its holder is in the driver.
pub(super) struct DriverCall(&'static DriverCalls);

impl DriverCall {
    /// Gives `Cancelled` if the process is exiting.
    pub(super) fn begin() -> Result<Self> {
        let call = Self(DRIVER_CALLS.get());
        call.0.inside.fetch_add(1, SeqCst);
        if call.0.closed.load(SeqCst) {
            return Err(EXITING);
        }
        Ok(call)
    }
}

impl Drop for DriverCall {
    fn drop(&mut self) {
        self.0.inside.fetch_sub(1, SeqCst);
    }
}
