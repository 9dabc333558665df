//! Borrows signals from the program: to note a request to stop, and to hold SIGTERM back.
//!
//! The program's own handler still runs, and is put back when the signal is no longer needed. A
//! forked child gets the program's behaviour. Calls that change a role must not race each other.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU8, AtomicUsize};

use once_cell::race::OnceRef;

const STOPS: u8 = 1;
const HELD: u8 = 2;
const SIGNAL_COUNT: usize = 65;

const NAMES: [(&str, i32); 10] = [
    ("HUP", libc::SIGHUP),
    ("INT", libc::SIGINT),
    ("QUIT", libc::SIGQUIT),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("ALRM", libc::SIGALRM),
    ("TERM", libc::SIGTERM),
    ("CONT", libc::SIGCONT),
    ("URG", libc::SIGURG),
    ("XCPU", libc::SIGXCPU),
];

const UNFIT: [i32; 9] = [
    libc::SIGKILL,
    libc::SIGSTOP,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGABRT,
    libc::SIGTRAP,
    libc::SIGSYS,
];

/// An action that the program has had. None is freed, as a handler may be reading it.
struct Saved {
    action: libc::sigaction,
    older: Option<&'static Saved>,
}

struct Slot {
    roles: AtomicU8,
    /// The program's action, which is one of those in `saved`.
    previous: AtomicPtr<libc::sigaction>,
    saved: AtomicPtr<Saved>,
    /// Breaks the loop when the program's handler chains back to ours.
    forwarding: AtomicBool,
}

static SLOTS: [Slot; SIGNAL_COUNT] = [const {
    Slot {
        roles: AtomicU8::new(0),
        previous: AtomicPtr::new(std::ptr::null_mut()),
        saved: AtomicPtr::new(std::ptr::null_mut()),
        forwarding: AtomicBool::new(false),
    }
}; SIGNAL_COUNT];
static ON_STOP: OnceRef<'static, fn()> = OnceRef::new();
static OWNER: AtomicI32 = AtomicI32::new(0);
static WAKER: AtomicI32 = AtomicI32::new(-1);
static WAKING: AtomicUsize = AtomicUsize::new(0);
static STOP_REQUEST: AtomicI32 = AtomicI32::new(0);
static TERM_WAITS: AtomicBool = AtomicBool::new(false);

/// The number of "TERM", "sigterm" or "15".
pub fn number(name: &str) -> Option<i32> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    NAMES
        .iter()
        .find(|(known, _)| *known == name)
        .map(|&(_, number)| number)
        .or(name.parse().ok())
}

pub fn name(signal: i32) -> String {
    let known = NAMES.iter().find(|&&(_, number)| number == signal);
    known.map_or_else(
        || format!("signal {signal}"),
        |(name, _)| format!("SIG{name}"),
    )
}

/// Whether a program can catch this signal and go on.
pub fn can_request_stop(signal: i32) -> bool {
    let exists =
        (1..32).contains(&signal) || (libc::SIGRTMIN()..=libc::SIGRTMAX()).contains(&signal);
    exists && (signal as usize) < SIGNAL_COUNT && !UNFIT.contains(&signal)
}

/// Has each signal that comes from now on write to this eventfd. A stop signal also calls
/// `on_stop`, which must be async-signal-safe and the same each time.
pub fn begin(waker: RawFd, on_stop: &'static fn()) {
    let _ = ON_STOP.set(on_stop);
    // A forked child still has its parent's roles and pending signals.
    TERM_WAITS.store(false, SeqCst);
    WAKING.store(0, SeqCst);
    end();
    OWNER.store(own_pid(), SeqCst);
    WAKER.store(waker, SeqCst);
}

/// Gives every signal back. The eventfd may be closed afterwards.
pub fn end() {
    (1..SIGNAL_COUNT as i32).for_each(|signal| drop_role(signal, STOPS));
    release_term();
    STOP_REQUEST.store(0, SeqCst);
    WAKER.store(-1, SeqCst);
    while WAKING.load(SeqCst) != 0 {
        std::thread::yield_now();
    }
}

pub fn set_stops(signal: i32, stops: bool) {
    if stops {
        add_role(signal, STOPS)
    } else {
        drop_role(signal, STOPS)
    }
}

/// The stop signal that has come since the last call.
pub fn take_stop_request() -> Option<i32> {
    Some(STOP_REQUEST.swap(0, SeqCst)).filter(|&signal| signal != 0)
}

pub fn hold_term() {
    add_role(libc::SIGTERM, HELD);
}

pub fn term_is_waiting() -> bool {
    TERM_WAITS.load(SeqCst)
}

/// Stops holding SIGTERM, and delivers the one that came meanwhile.
pub fn release_term() {
    drop_role(libc::SIGTERM, HELD);
    deliver_waiting_term();
}

fn deliver_waiting_term() {
    if TERM_WAITS.swap(false, SeqCst) {
        // SAFETY: it signals this process alone.
        unsafe { libc::kill(own_pid(), libc::SIGTERM) };
    }
}

fn own_pid() -> i32 {
    std::process::id() as i32
}

fn our_handler() -> usize {
    handle as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as usize
}

fn is_function(action: &libc::sigaction) -> bool {
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
}

fn current_action(signal: i32) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: it only reads, into a struct that is valid when zeroed.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}

fn set_action(signal: i32, action: &libc::sigaction) {
    // SAFETY: the action is ours, or one that the program had installed.
    unsafe { libc::sigaction(signal, action, std::ptr::null_mut()) };
}

impl Slot {
    fn previous(&self) -> Option<&'static libc::sigaction> {
        // SAFETY: NULL or a leaked box.
        unsafe { self.previous.load(SeqCst).as_ref() }
    }

    /// An action that was seen before is used again, so memory grows only with different handlers.
    fn remember(&self, action: libc::sigaction) {
        // SAFETY: NULL or a leaked box.
        let newest = unsafe { self.saved.load(SeqCst).as_ref() };
        let key = |action: &libc::sigaction| (action.sa_sigaction, action.sa_flags);
        let mut all = std::iter::successors(newest, |saved| saved.older);
        let saved = all
            .find(|saved| key(&saved.action) == key(&action))
            .unwrap_or_else(|| {
                let saved: &Saved = Box::leak(Box::new(Saved {
                    action,
                    older: newest,
                }));
                self.saved
                    .store(std::ptr::from_ref(saved).cast_mut(), SeqCst);
                saved
            });
        self.previous
            .store((&raw const saved.action).cast_mut(), SeqCst);
    }
}

fn add_role(signal: i32, role: u8) {
    let slot = &SLOTS[signal as usize];
    slot.roles.fetch_or(role, SeqCst);
    let theirs = current_action(signal);
    if theirs.sa_sigaction == our_handler() {
        return;
    }
    slot.remember(theirs);
    slot.forwarding.store(false, SeqCst);
    // A program with a handler may count on its calls being interrupted, as Python does.
    let flags = if is_function(&theirs) {
        theirs.sa_flags & (libc::SA_RESTART | libc::SA_ONSTACK)
    } else {
        libc::SA_RESTART | libc::SA_ONSTACK
    };
    set_action(
        signal,
        &libc::sigaction {
            sa_sigaction: our_handler(),
            sa_flags: flags | libc::SA_SIGINFO,
            ..theirs
        },
    );
}

fn drop_role(signal: i32, role: u8) {
    let slot = &SLOTS[signal as usize];
    let was_last = slot.roles.fetch_and(!role, SeqCst) == role;
    // If the program has installed another handler since, that one stays.
    if was_last
        && current_action(signal).sa_sigaction == our_handler()
        && let Some(previous) = slot.previous()
    {
        set_action(signal, previous);
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: errno's place is always valid.
    let errno = unsafe { *libc::__errno_location() };
    let slot = &SLOTS[signal as usize];
    let roles = if OWNER.load(SeqCst) == own_pid() {
        slot.roles.load(SeqCst)
    } else {
        0
    };
    let has_handler = slot.previous().is_some_and(is_function);
    if roles & STOPS != 0 {
        STOP_REQUEST.store(signal, SeqCst);
        ON_STOP.get().inspect(|on_stop| on_stop());
    }
    let is_held = roles & HELD != 0 && (roles & STOPS == 0 || has_handler);
    if is_held {
        TERM_WAITS.store(true, SeqCst);
        if slot.roles.load(SeqCst) & HELD == 0 {
            deliver_waiting_term();
        }
    }
    if roles != 0 {
        wake();
    }
    if !is_held && (roles == 0 || has_handler) {
        forward(slot, signal, info, context);
    }
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
}

fn wake() {
    WAKING.fetch_add(1, SeqCst);
    // SAFETY: `end` waits for WAKING, so the descriptor is still the eventfd, or it is -1.
    unsafe { libc::write(WAKER.load(SeqCst), 1u64.to_ne_bytes().as_ptr().cast(), 8) };
    WAKING.fetch_sub(1, SeqCst);
}

/// Does what the signal would have done without us.
fn forward(slot: &Slot, signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some(previous) = slot.previous() else {
        return;
    };
    if !is_function(previous) {
        set_action(signal, previous);
        // SAFETY: the signal is blocked in its handler, so it acts when the handler returns.
        unsafe { libc::raise(signal) };
    } else if !slot.forwarding.swap(true, SeqCst) {
        type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
        // SAFETY: SA_SIGINFO says which of the two types the program's handler has.
        unsafe {
            if previous.sa_flags & libc::SA_SIGINFO != 0 {
                std::mem::transmute::<usize, WithInfo>(previous.sa_sigaction)(
                    signal, info, context,
                );
            } else {
                std::mem::transmute::<usize, extern "C" fn(c_int)>(previous.sa_sigaction)(signal);
            }
        }
        slot.forwarding.store(false, SeqCst);
    }
}
