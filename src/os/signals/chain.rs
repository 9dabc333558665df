//! Puts a handler in front of the program's action for a signal, and takes it away again.
//!
//! Each action that is covered gets an entry point of its own. So a handler that the program puts
//! over ours, and that calls ours in turn, reaches the action before it, and never itself.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use once_cell::race::{OnceBox, OnceRef};

pub const SIGNAL_COUNT: usize = 65;

type Entry = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Gets the signal and whether the program handles it, and says whether to pass it on.
pub type Filter = fn(i32, bool) -> bool;

#[rustfmt::skip]
static ENTRIES: [Entry; 16] = [
    enter::<0>, enter::<1>, enter::<2>, enter::<3>, enter::<4>, enter::<5>, enter::<6>, enter::<7>,
    enter::<8>, enter::<9>, enter::<10>, enter::<11>, enter::<12>, enter::<13>, enter::<14>, enter::<15>,
];
/// For each signal, the action behind each entry point. None is freed: a handler may be reading it.
static COVERED: [[OnceBox<libc::sigaction>; 16]; SIGNAL_COUNT] =
    [const { [const { OnceBox::new() }; 16] }; SIGNAL_COUNT];
static FILTER: OnceRef<'static, Filter> = OnceRef::new();

/// The filter must be async-signal-safe, and the same each time.
pub fn set_filter(filter: &'static Filter) {
    let _ = FILTER.set(filter);
}

/// Covers or uncovers the signal, as `is_wanted` says when told whether the program handles it.
/// If the program has put another handler over ours, that one is the program's action.
pub fn arrange(signal: i32, is_wanted: impl FnOnce(bool) -> bool) {
    let current = exchange(signal, None);
    let covered = &COVERED[signal as usize];
    let behind = ENTRIES
        .iter()
        .position(|&entry| entry as usize == current.sa_sigaction)
        .and_then(|index| covered[index].get());
    let next = match (behind, is_wanted(is_handler(behind.unwrap_or(&current)))) {
        (Some(&theirs), false) => theirs,
        (None, true) => {
            let key = |action: &libc::sigaction| (action.sa_sigaction, action.sa_flags);
            let is_its_place =
                |place: &OnceBox<_>| key(place.get_or_init(|| Box::new(current))) == key(&current);
            let Some(index) = covered.iter().position(is_its_place) else {
                return;
            };
            // A program with a handler may count on its calls being interrupted, as Python does.
            let flags = if is_handler(&current) {
                current.sa_flags & (libc::SA_RESTART | libc::SA_ONSTACK | libc::SA_NODEFER)
            } else {
                libc::SA_RESTART | libc::SA_ONSTACK
            };
            libc::sigaction {
                sa_sigaction: ENTRIES[index] as usize,
                sa_flags: flags | libc::SA_SIGINFO,
                ..current
            }
        }
        _ => return,
    };
    let replaced = exchange(signal, Some(&next));
    if replaced.sa_sigaction != current.sa_sigaction {
        // The program changed it in this very moment.
        exchange(signal, Some(&replaced));
    }
}

fn is_handler(action: &libc::sigaction) -> bool {
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
}

fn exchange(signal: i32, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = MaybeUninit::zeroed();
    // SAFETY: `new` is ours, or one that the program had installed. `old` is valid when zeroed.
    unsafe {
        let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
        libc::sigaction(signal, new, old.as_mut_ptr());
        old.assume_init()
    }
}

extern "C" fn enter<const INDEX: usize>(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    let covered = COVERED.get(signal as usize);
    let Some(theirs) = covered.and_then(|covered| covered[INDEX].get()) else {
        return;
    };
    // SAFETY: errno's place is always valid.
    let errno = unsafe { *libc::__errno_location() };
    let passes = FILTER
        .get()
        .is_none_or(|filter| filter(signal, is_handler(theirs)));
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    if passes {
        pass_on(theirs, signal, info, context);
    }
}

/// Does what the signal would have done without us. The program's handler may never return.
fn pass_on(
    theirs: &libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    match theirs.sa_sigaction {
        libc::SIG_IGN => {}
        libc::SIG_DFL => {
            exchange(signal, Some(theirs));
            // SAFETY: the signal is blocked in its handler, so it acts when the handler returns.
            unsafe { libc::raise(signal) };
        }
        // SAFETY: SA_SIGINFO says which of the two types the program's handler has.
        handler => unsafe {
            if theirs.sa_flags & libc::SA_RESETHAND != 0 {
                libc::signal(signal, libc::SIG_DFL);
            }
            if theirs.sa_flags & libc::SA_SIGINFO != 0 {
                std::mem::transmute::<usize, Entry>(handler)(signal, info, context);
            } else {
                std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
            }
        },
    }
}
