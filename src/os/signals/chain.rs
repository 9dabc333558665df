//! Puts a handler in front of the program's action for a signal, and takes it away again.
//!
//! Each action that is covered gets an entry point of its own. So a handler that the program puts
//! over ours, and that calls ours in turn, reaches the action before it. One delivery is filtered
//! once, and passes no entry point twice, however the handlers are chained.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};

use once_cell::race::OnceRef;

use super::fatal::{self, CRASHES};
use super::record::{self, ENDINGS};
use crate::os::{own_memory, process};

pub const SIGNAL_COUNT: usize = 65;

type Entry = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Gets the signal and whether the program handles it, and says whether to pass it on.
pub type Filter = fn(i32, bool) -> bool;

/// What the program does with a signal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    Default,
    Ignored,
    Handled,
}

struct Slot {
    /// The action behind each entry point. None is freed, as a handler may be reading it.
    covered: [AtomicPtr<libc::sigaction>; 8],
    next: AtomicUsize,
    /// The delivery that is being passed on: see [`Delivery`].
    delivery: [AtomicUsize; 4],
}

/// Its thread, a place on its stack, how far above that its context lies, and the entry points passed.
type Delivery = [usize; 4];

#[rustfmt::skip]
static ENTRIES: [Entry; 8] = [
    enter::<0>, enter::<1>, enter::<2>, enter::<3>, enter::<4>, enter::<5>, enter::<6>, enter::<7>,
];
static SLOTS: [Slot; SIGNAL_COUNT] = [const {
    Slot {
        covered: [const { AtomicPtr::new(std::ptr::null_mut()) }; 8],
        next: AtomicUsize::new(0),
        delivery: [const { AtomicUsize::new(0) }; 4],
    }
}; SIGNAL_COUNT];
static FILTER: OnceRef<'static, Filter> = OnceRef::new();

impl Slot {
    fn behind(&self, index: usize) -> Option<&'static libc::sigaction> {
        // SAFETY: NULL or a leaked box.
        unsafe { self.covered[index].load(SeqCst).as_ref() }
    }

    /// An action that was seen lately keeps its entry point, so memory grows only with new handlers.
    fn entry_for(&self, action: libc::sigaction) -> Entry {
        let key = |action: &libc::sigaction| (action.sa_sigaction, action.sa_flags);
        let known =
            (0..ENTRIES.len()).find(|&index| self.behind(index).map(key) == Some(key(&action)));
        ENTRIES[known.unwrap_or_else(|| {
            let index = self.next.fetch_add(1, SeqCst) % ENTRIES.len();
            self.covered[index].store(Box::into_raw(Box::new(action)), SeqCst);
            index
        })]
    }

    /// The program's action, if `current` is ours.
    fn covered_by(&self, current: &libc::sigaction) -> Option<&'static libc::sigaction> {
        let is_current = |&entry: &Entry| entry as usize == current.sa_sigaction;
        self.behind(ENTRIES.iter().position(is_current)?)
    }

    fn set_delivery(&self, delivery: Delivery) {
        (self.delivery.iter().zip(delivery)).for_each(|(word, value)| word.store(value, SeqCst));
    }
}

/// The filter must be async-signal-safe, and the same each time.
pub fn set_filter(filter: &'static Filter) {
    let _ = FILTER.set(filter);
}

/// Covers or uncovers the signal, as `is_wanted` says. If the program has put another handler over
/// ours, that one is the program's action.
pub fn arrange(signal: i32, is_wanted: impl FnOnce(Disposition) -> bool) {
    let (slot, current) = (&SLOTS[signal as usize], exchange(signal, None));
    let behind = slot.covered_by(&current);
    let next = match (behind, is_wanted(disposition(behind.unwrap_or(&current)))) {
        (Some(&theirs), false) => theirs,
        // The program has saved ours and put it back with `signal`, which keeps no flags.
        (Some(_), true) if current.sa_flags & libc::SA_SIGINFO == 0 => libc::sigaction {
            sa_flags: current.sa_flags | libc::SA_SIGINFO | libc::SA_ONSTACK,
            ..current
        },
        (None, true) => {
            // A program with a handler may count on its calls being interrupted, as Python does.
            let flags = match disposition(&current) {
                Disposition::Handled => {
                    let kept = libc::SA_RESTART | libc::SA_ONSTACK | libc::SA_NODEFER;
                    let for_overflows = if signal == libc::SIGSEGV {
                        libc::SA_ONSTACK
                    } else {
                        0
                    };
                    current.sa_flags & kept | for_overflows
                }
                _ => libc::SA_RESTART | libc::SA_ONSTACK,
            };
            libc::sigaction {
                sa_sigaction: slot.entry_for(current) as usize,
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

/// The address of the program's handler, whether or not it is covered.
pub fn handler(signal: i32) -> usize {
    let current = exchange(signal, None);
    let behind = SLOTS[signal as usize].covered_by(&current);
    behind.unwrap_or(&current).sa_sigaction
}

fn disposition(action: &libc::sigaction) -> Disposition {
    match action.sa_sigaction {
        libc::SIG_DFL => Disposition::Default,
        libc::SIG_IGN => Disposition::Ignored,
        _ => Disposition::Handled,
    }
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
    deliver(INDEX, signal, info, context);
}

#[inline(never)]
fn deliver(index: usize, signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let slot = SLOTS.get(signal as usize);
    let Some((slot, theirs)) = slot.and_then(|slot| Some((slot, slot.behind(index)?))) else {
        return;
    };
    // SAFETY: errno's place is always valid.
    let errno = unsafe { *libc::__errno_location() };
    let current = exchange(signal, None);
    let is_from_kernel = current.sa_sigaction == ENTRIES[index] as usize;
    let copy = match is_from_kernel {
        true if current.sa_flags & libc::SA_SIGINFO == 0 => None,
        // SAFETY: the kernel's.
        true => unsafe { info.as_ref() }.copied(),
        // A handler of the program's may call ours with one argument, and the rest is then garbage.
        false => own_memory::get(info.addr() as u64),
    };
    let details = copy
        .as_ref()
        .filter(|it: &&libc::siginfo_t| it.si_signo == signal);
    let known_context = details.map_or(std::ptr::null_mut(), |_| context);
    let (thread, place) = (process::thread_id() as usize, (&raw const errno).addr());
    let distance = context.addr().wrapping_sub(place);
    let outer @ [outer_thread, outer_place, outer_distance, passed] =
        slot.delivery.each_ref().map(|word| word.load(SeqCst));
    // A handler that jumped out has left its delivery behind. A new one has its context as near.
    let is_chained = thread == outer_thread && place < outer_place && distance != outer_distance;
    let has_handler = disposition(theirs) == Disposition::Handled;
    let is_default = disposition(theirs) == Disposition::Default;
    // A handler that calls the one before it would have found none, and the program gone on.
    let is_called = is_chained
        || (!is_from_kernel
            && (disposition(&current) == Disposition::Handled || fatal::takes(signal)));
    let is_dropped = details.is_some_and(|info| super::child::ignores(signal, info))
        || (is_default && is_called && fatal::may_go_on(signal, known_context));
    if is_default && !is_dropped {
        record::note_sender(signal, details);
    }
    let passes = match is_chained {
        _ if is_dropped => false,
        true => passed & 1 << index == 0,
        false if CRASHES.contains(&signal) || fatal::is_dying() => true,
        false => FILTER
            .get()
            .is_none_or(|filter| filter(signal, has_handler)),
    };
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    if passes {
        let (during, after) = match is_chained {
            true => (
                [thread, outer_place, outer_distance, passed | 1 << index],
                outer,
            ),
            false => ([thread, place, distance, 1 << index], Delivery::default()),
        };
        slot.set_delivery(during);
        let checked = details.map_or(std::ptr::null_mut(), |_| info);
        let pass_on = || {
            pass_on(
                theirs,
                signal,
                if is_default { checked } else { info },
                context,
            )
        };
        match has_handler || is_default {
            true => fatal::Delivery {
                signal,
                info: details,
                context: known_context,
                handler: theirs.sa_sigaction as u64,
            }
            .run(&pass_on),
            false => pass_on(),
        }
        slot.set_delivery(after);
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
            let (process, thread) = (std::process::id(), process::thread_id());
            // SAFETY: the kernel checks `info`, which it keeps for the core dump. The signal is
            // blocked in its handler, so it acts when the handler returns.
            unsafe {
                if libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, signal, info) != 0 {
                    libc::raise(signal);
                }
            }
            // After `ppoll` or `sigsuspend`, the return would bring back a mask that blocks it.
            if ENDINGS.contains(&signal) {
                super::child::unblock(signal);
            }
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
