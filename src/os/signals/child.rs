//! Lets a rank's child live through signals that are sent to the whole job, and obey its rank's.

use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

/// Bit N-1 stands for signal N.
static IGNORED: AtomicU64 = AtomicU64::new(0);
static RANK: AtomicI32 = AtomicI32::new(0);

pub fn set(rank: i32, signals: u64) {
    RANK.store(rank, SeqCst);
    IGNORED.store(signals, SeqCst);
}

/// Async-signal-safe.
pub fn is_listed(signal: i32) -> bool {
    IGNORED.load(SeqCst) >> (signal - 1) & 1 != 0
}

/// Async-signal-safe. What comes from the rank, this process, its parent or its own timer counts.
pub fn ignores(signal: i32, info: &libc::siginfo_t) -> bool {
    let is_foreign = match info.si_code {
        libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL => {
            // SAFETY: the kernel fills in the sender for these codes. The calls cannot fail.
            unsafe {
                ![RANK.load(SeqCst), libc::getpid(), libc::getppid()].contains(&info.si_pid())
            }
        }
        _ => [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP].contains(&signal),
    };
    is_foreign && is_listed(signal)
}

pub fn unblock(signal: i32) {
    let mut set = std::mem::MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, set.as_ptr(), std::ptr::null_mut());
    }
}
