//! Holds a thread back for a moment when a signal may end the process, so that another can say why.
//!
//! The handler takes no lock and allocates nothing. It never waits past its time, and then the
//! signal does what it would have done. One thread has the floor at a time. A handler of the
//! program's that has once recovered is called at once from then on, as runtimes fault all day.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGSEGV, SIGTERM};

use super::record::{self, ENDINGS, Record};
use crate::Deadline;
use crate::os::thread::BlockedSignals;
use crate::os::{last_call, output, own_memory, process, wakeup};

pub const CRASHES: [i32; 5] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT];

const NAP: Duration = Duration::from_micros(500);
/// How much longer than the thread that has the floor another one waits.
const TURN_NS: u64 = 30_000_000;
/// A nested signal's handler is at least this far down the stack.
const NESTING: u64 = 512;
const MARK: u64 = 0x756e_6861_6e67_2121;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    Writing,
    /// The thread waits to be described, and then calls the program's handler.
    Waiting,
    InHandler,
    /// That has returned, and the signal may be about to come again.
    Returned,
    /// Nothing can save the process. The thread waits to be released.
    Final,
    Released,
}

/// Who has the floor. The number tells one signal from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Floor {
    pub phase: Phase,
    pub thread: u32,
    pub number: u32,
}

/// What the description has shown of the program's handler.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    /// It raises the signal again, and does not mind if that waits for its return.
    pub may_defer: bool,
    /// The thread is in `abort`, which goes on if the handler returns.
    pub is_aborting: bool,
}

static FLOOR: AtomicU64 = AtomicU64::new(0);
/// The process that takes last words, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);
static TAKES_ENDINGS: AtomicBool = AtomicBool::new(false);
static PATIENCE_NS: AtomicU64 = AtomicU64::new(0);
static DUE_NS: AtomicU64 = AtomicU64::new(0);
/// What is left of the patience while the program's handler runs.
static LEFT_NS: AtomicU64 = AtomicU64::new(0);
/// The address of a mark in the frame that has called the program's handler.
static FRAME: AtomicU64 = AtomicU64::new(0);
static MAY_DEFER: AtomicBool = AtomicBool::new(false);
static IS_ABORTING: AtomicBool = AtomicBool::new(false);
static WAS_HEARD: AtomicBool = AtomicBool::new(false);
/// By signal.
static RECOVERS: [AtomicU64; 32] = [const { AtomicU64::new(0) }; 32];

fn now_ns() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn in_ns(span: Duration) -> u64 {
    span.as_nanos().min(1 << 60) as u64
}

impl Floor {
    pub fn now() -> Self {
        use Phase::*;
        let word = FLOOR.load(SeqCst);
        let phases = [
            Idle, Writing, Waiting, InHandler, Returned, Final, Released, Idle,
        ];
        Self {
            phase: phases[word as usize & 7],
            thread: word as u32 >> 3,
            number: (word >> 32) as u32,
        }
    }

    /// Makes the change, unless another thread has made one.
    fn change(self, to: Self) -> bool {
        let word =
            |it: Self| u64::from(it.number) << 32 | u64::from(it.thread) << 3 | it.phase as u64;
        (FLOOR.compare_exchange(word(self), word(to), SeqCst, SeqCst)).is_ok()
    }

    fn advance(self, phase: Phase) -> bool {
        self.change(Self { phase, ..self })
    }

    /// The signal, if it still has the floor.
    pub fn record(self) -> Option<Record> {
        let record = record::read(self.thread);
        let is_written = !matches!(self.phase, Phase::Idle | Phase::Writing);
        (is_written && Self::now().number == self.number).then_some(record)
    }

    /// How much longer the thread waits.
    pub fn time_left(self) -> Duration {
        WAS_HEARD.store(true, SeqCst);
        Duration::from_nanos(DUE_NS.load(SeqCst).saturating_sub(now_ns()))
    }

    /// Lets a thread that is [`Phase::Waiting`] call the program's handler.
    pub fn hand_on(self, hints: Hints) {
        MAY_DEFER.store(hints.may_defer, SeqCst);
        IS_ABORTING.store(hints.is_aborting, SeqCst);
        self.advance(Phase::InHandler);
    }

    /// Whether the program's handler is known to have jumped out, for a thread with this stack pointer.
    pub fn has_jumped_out(self, sp: Option<u64>) -> bool {
        /// More stack than any handler uses.
        const REACH: u64 = 256 << 10;
        let frame = FRAME.load(SeqCst);
        own_memory::get(frame) != Some(MARK) || sp.is_some_and(|sp| frame.wrapping_sub(sp) > REACH)
    }

    /// Gives the floor up for a process that has lived on.
    pub fn withdraw(self) {
        let (signal, handler) = record::signal_and_handler();
        if self.advance(Phase::Idle) && self.phase == Phase::InHandler {
            RECOVERS[signal as usize % 32].store(handler, SeqCst);
        }
    }
}

/// Takes last words from now on, or no longer for no patience.
pub(super) fn set(patience: Duration, takes_endings: bool) {
    let owner = if patience.is_zero() {
        0
    } else {
        std::process::id()
    };
    PATIENCE_NS.store(in_ns(patience), SeqCst);
    // The first process of a container is deaf to them while it has no handler.
    TAKES_ENDINGS.store(takes_endings && owner != 1, SeqCst);
    if OWNER.load(SeqCst) != owner {
        wait_if_dying();
        OWNER.store(0, SeqCst);
        let floor = Floor::now();
        floor.advance(Phase::Idle);
        record::forget_senders();
        OWNER.store(owner, SeqCst);
    }
}

fn is_on() -> bool {
    OWNER.load(SeqCst) == std::process::id()
}

/// Whether a handler is wanted for the signal, where the program leaves it its default action.
pub(super) fn takes(signal: i32) -> bool {
    let is_ending = ENDINGS.contains(&signal) && TAKES_ENDINGS.load(SeqCst);
    (is_ending || CRASHES.contains(&signal)) && is_on()
}

pub fn is_dying() -> bool {
    matches!(Floor::now().phase, Phase::Final | Phase::Released) && is_on()
}

/// Keeps the caller while a signal is held back, so that nothing else ends the process first.
pub fn wait_if_dying() {
    /// A process that lives this long after its release has shrugged the signal off.
    const SURVIVED_NS: u64 = 5_000_000_000;
    loop {
        let floor = Floor::now();
        if matches!(
            floor.phase,
            Phase::Idle | Phase::InHandler | Phase::Returned
        ) || !is_on()
        {
            return;
        }
        if now_ns() > DUE_NS.load(SeqCst) + SURVIVED_NS {
            floor.advance(Phase::Idle);
        }
        std::thread::sleep(10 * NAP);
    }
}

/// Whether to do nothing when a handler of the program's calls ours in place of the default action.
///
/// Not if the very same fault has come again: that handler only forwards, and would for ever.
pub(super) fn may_go_on(signal: i32, context: *mut c_void) -> bool {
    static LAST_FAULT: AtomicU64 = AtomicU64::new(0);
    if ENDINGS.contains(&signal) || signal == SIGABRT {
        return true;
    }
    let mut registers = [0; 32];
    let (pc, address) = record::copy_context(context, &mut registers);
    let words = registers.iter().chain([&pc, &address]);
    let fault = words.fold(MARK, |all, word| {
        (all ^ word).wrapping_mul(MARK).rotate_left(29)
    });
    let is_known = LAST_FAULT.swap(fault, SeqCst) == fault;
    CRASHES.contains(&signal) && !is_known
}

/// Has a dying process wait at least this much longer.
pub fn hold(span: Duration) {
    DUE_NS.fetch_max(now_ns() + in_ns(span), SeqCst);
}

/// Lets a dying process end.
pub fn release() {
    let floor = Floor::now();
    if floor.phase == Phase::Final {
        floor.advance(Phase::Released);
    }
}

/// One delivery of a signal that [`takes`] or [`CRASHES`] lists.
pub(super) struct Delivery<'a> {
    pub signal: i32,
    pub info: Option<&'a libc::siginfo_t>,
    pub context: *mut c_void,
    /// The program's, or 0 for the default action.
    pub handler: u64,
}

impl Delivery<'_> {
    /// Calls `pass_on` once.
    pub fn run(&self, pass_on: &dyn Fn()) {
        let mark = AtomicU64::new(MARK);
        let frame = std::hint::black_box(&mark).as_ptr().addr() as u64;
        let floor = keeping_errno(|| self.is_news().then(|| self.have_a_say(frame)).flatten());
        pass_on();
        if let Some(floor) = floor {
            keeping_errno(|| self.follow_return(floor));
        }
        mark.store(0, SeqCst);
    }

    fn is_news(&self) -> bool {
        let recovers = || RECOVERS[self.signal as usize % 32].load(SeqCst) == self.handler;
        let is_shrugged_off = || {
            let sender = self.info.and_then(record::sender);
            std::process::id() == 1 && sender.is_some_and(|pid| pid != 1)
        };
        let is_handled = self.handler != 0 && (ENDINGS.contains(&self.signal) || recovers());
        !is_handled && takes(self.signal) && !is_shrugged_off()
    }

    /// Gives the floor, if it has it while the program's handler runs.
    fn have_a_say(&self, frame: u64) -> Option<Floor> {
        let blocked = BlockedSignals::asynchronous();
        let floor = self.take_floor(frame)?;
        record::write(self.signal, self.info, self.context, self.handler);
        FRAME.store(frame, SeqCst);
        for flag in [&MAY_DEFER, &IS_ABORTING, &WAS_HEARD] {
            flag.store(false, SeqCst);
        }
        DUE_NS.store(now_ns() + PATIENCE_NS.load(SeqCst), SeqCst);
        last_call::call(Some(self.signal));
        if self.handler == 0 {
            die(floor);
            return None;
        }
        wait_in(floor, Phase::Waiting, Phase::InHandler);
        LEFT_NS.store(DUE_NS.load(SeqCst).saturating_sub(now_ns()), SeqCst);
        drop(blocked);
        if MAY_DEFER.load(SeqCst) {
            block_until_return(self.signal);
        }
        Some(Floor {
            phase: Phase::InHandler,
            ..floor
        })
    }

    /// `None` if there is nothing new to say.
    fn take_floor(&self, frame: u64) -> Option<Floor> {
        let thread = process::thread_id() as u32;
        loop {
            let seen = Floor::now();
            let is_mine = seen.thread == thread;
            let is_sequel = is_mine
                && match seen.phase {
                    Phase::InHandler => !seen.has_jumped_out(Some(frame + NESTING)),
                    Phase::Returned => record::signal_and_handler().0 == self.signal,
                    _ => false,
                };
            match seen.phase {
                _ if is_sequel => {
                    if self.handler == 0 {
                        die_after_all(seen);
                    }
                    return None;
                }
                Phase::InHandler if is_mine => {
                    seen.withdraw();
                    last_call::call(None);
                    wakeup::wake();
                    self.is_news().then_some(())?;
                }
                Phase::InHandler if self.handler != 0 => return None,
                Phase::Idle | Phase::InHandler | Phase::Returned => {
                    let floor = Floor {
                        phase: Phase::Writing,
                        thread,
                        number: seen.number.wrapping_add(1),
                    };
                    DUE_NS.store(now_ns() + PATIENCE_NS.load(SeqCst), SeqCst);
                    if seen.change(floor) {
                        return Some(floor);
                    }
                }
                _ if is_mine || now_ns() > DUE_NS.load(SeqCst) + TURN_NS => return None,
                _ => std::thread::sleep(NAP),
            }
        }
    }

    fn follow_return(&self, floor: Floor) {
        let _blocked = BlockedSignals::asynchronous();
        let (is_pending, is_default) = pending_and_default(self.signal);
        if (is_pending && is_default) || IS_ABORTING.load(SeqCst) {
            die_after_all(floor);
        } else if is_pending || is_default || self.signal == SIGABRT {
            floor.advance(Phase::Returned);
        } else if Floor::now() == floor {
            floor.withdraw();
            last_call::call(None);
        }
        wakeup::wake();
    }
}

fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: errno's place is always valid.
    let errno = unsafe { *libc::__errno_location() };
    let result = body();
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    result
}

/// Stays in `phase` until another thread ends it, or the time is up. False if the floor was lost.
fn wait_in(floor: Floor, phase: Phase, next: Phase) -> bool {
    let waiting = Floor { phase, ..floor };
    if !floor.change(waiting) {
        return false;
    }
    wakeup::wake();
    while Floor::now() == waiting && now_ns() < DUE_NS.load(SeqCst) {
        std::thread::sleep(NAP);
    }
    waiting.advance(next);
    true
}

fn die(floor: Floor) {
    if wait_in(floor, Phase::Final, Phase::Released) && !WAS_HEARD.load(SeqCst) {
        let line: &[u8] = match record::signal_and_handler().0 {
            SIGTERM => b"unhang: this rank is ended by SIGTERM\n",
            SIGHUP => b"unhang: this rank is ended by SIGHUP\n",
            _ => b"unhang: this process has crashed, and no thread can run to say where\n",
        };
        let _ = output::write(output::STDERR, line, Deadline::Now);
    }
}

/// The time that the program's handler took does not count.
fn die_after_all(floor: Floor) {
    let left = LEFT_NS.load(SeqCst).max(PATIENCE_NS.load(SeqCst) / 5);
    DUE_NS.store(now_ns() + left, SeqCst);
    die(floor);
}

fn block_until_return(signal: i32) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set. The kernel restores the mask when the handler returns.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
    }
}

fn pending_and_default(signal: i32) -> (bool, bool) {
    let (mut pending, mut action) = (
        MaybeUninit::zeroed(),
        MaybeUninit::<libc::sigaction>::zeroed(),
    );
    // SAFETY: both are valid when zeroed, and the calls only fill them.
    unsafe {
        libc::sigpending(pending.as_mut_ptr());
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        (
            libc::sigismember(pending.as_ptr(), signal) == 1,
            action.assume_init_ref().sa_sigaction == libc::SIG_DFL,
        )
    }
}
