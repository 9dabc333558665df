//! Starts the library's threads. They block asynchronous signals from birth, so that Ctrl-C reaches
//! the trainer's own thread.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use super::fork::PerProcess;
use super::process;
use super::signal_stack::SignalStack;
use crate::{Error, Result, Status};

/// The stack for a thread that runs user code: what `pthread_create` gives by default.
pub const USER_STACK: usize = 8 << 20;

/// Faults must still reach their handlers, and profilers their samples.
const NEVER_BLOCKED: [i32; 8] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGABRT,
    libc::SIGPROF,
];

thread_local!(static IS_OURS: Cell<bool> = const { Cell::new(false) });

/// Starts a named thread. `body` is dropped if the system refuses.
pub fn spawn(
    name: &str,
    stack: usize,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let builder = Builder::new()
        .name(name.replace('\0', " "))
        .stack_size(stack);
    let _inherited_by_the_thread = BlockedSignals::asynchronous();
    let started = builder.spawn(move || {
        let _stay = super::thread_sanitizer::inside();
        IS_OURS.set(true);
        let _for_overflows = SignalStack::install();
        let _listed = Listed::begin();
        body();
    });
    started.map_err(|why| {
        Error::new(
            Status::Exhausted,
            format!("cannot start thread {name:?}: {why}; use fewer threads, or raise the limits on processes and memory (ulimit -u, -v)"),
        )
    })
}

/// Whether the library started the calling thread.
pub fn is_ours() -> bool {
    IS_OURS.get()
}

/// The kernel's ids of the threads that the library has started.
pub fn ours() -> BTreeSet<u32> {
    listed().clone()
}

fn listed() -> MutexGuard<'static, BTreeSet<u32>> {
    static IDS: PerProcess<Mutex<BTreeSet<u32>>> = PerProcess::new();
    IDS.get().lock().unwrap_or_else(PoisonError::into_inner)
}

struct Listed(u32);

impl Listed {
    fn begin() -> Self {
        let id = process::thread_id() as u32;
        listed().insert(id);
        Self(id)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        listed().remove(&self.0);
    }
}

/// Blocks signals on this thread until it is dropped.
pub struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    pub fn asynchronous() -> Self {
        let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: sigfillset initialises `blocked`, and all zeros is a valid `before`.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            for signal in NEVER_BLOCKED {
                libc::sigdelset(blocked.as_mut_ptr(), signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set came from pthread_sigmask.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}
