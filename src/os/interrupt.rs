//! Has a running thread copy its registers and its stack, in a signal handler that never waits.
//!
//! Only a signal that the program leaves alone is borrowed, and it is given back afterwards.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::fork::PerProcess;
use super::own_memory;
use super::process::thread_id;
use crate::Deadline;

/// The first two are ignored by default. The library's own workers block all but the last.
const SIGNALS: [c_int; 3] = [libc::SIGURG, libc::SIGWINCH, libc::SIGPROF];
const STACK_BYTES: usize = 256 * 1024;
/// A leaf function may keep data this far below its stack pointer.
const RED_ZONE: u64 = 128;

/// A thread at one moment.
#[derive(Clone)]
pub struct Sample<Stack = Vec<u8>> {
    pub pc: u64,
    /// By their DWARF numbers.
    pub registers: [u64; 32],
    pub stack_start: u64,
    pub stack: Stack,
}

struct Slot {
    /// The id of the thread that is asked, or one of the constants below.
    state: AtomicI64,
    sample: UnsafeCell<(Sample<[u8; STACK_BYTES]>, usize)>,
}

const IDLE: i64 = 0;
const WRITING: i64 = -1;
const WRITTEN: i64 = -2;

// SAFETY: only the handler that set WRITING writes `sample`, and only the asker reads it, after.
unsafe impl Sync for Slot {}

static SLOT: Slot = Slot {
    state: AtomicI64::new(IDLE),
    // SAFETY: it is all integers.
    sample: unsafe { std::mem::zeroed() },
};

/// Samples a thread that blocks the signals in the mask `blocked`, if it answers in time.
pub fn sample(id: u32, blocked: u64, deadline: Deadline) -> Option<Sample> {
    static ASKER: PerProcess<Mutex<()>> = PerProcess::new();
    let _only_asker = ASKER.get().lock().ok()?;
    let is_free = |&signal: &c_int| {
        blocked & (1 << (signal - 1)) == 0 && swap(signal, None).sa_sigaction == libc::SIG_DFL
    };
    let signal = SIGNALS.into_iter().find(is_free)?;
    // A handler that outstayed an earlier deadline may still be at it.
    let ask = |state| (state != WRITING).then_some(id.into());
    SLOT.state.fetch_update(SeqCst, SeqCst, ask).ok()?;

    let ours = action(answer as *const () as usize);
    let before = swap(signal, Some(&ours));
    let is_sent = before.sa_sigaction == libc::SIG_DFL
        // SAFETY: the kernel checks the ids, and the handler is in place.
        && unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, signal) } == 0;
    while is_sent && SLOT.state.load(SeqCst) != WRITTEN && !deadline.has_passed() {
        std::thread::sleep(Duration::from_micros(200));
    }
    // Ignoring a signal discards it if it is still pending.
    let meanwhile = swap(signal, Some(&action(libc::SIG_IGN)));
    let is_still_ours = meanwhile.sa_sigaction == ours.sa_sigaction;
    swap(
        signal,
        Some(if is_still_ours { &before } else { &meanwhile }),
    );

    let end = |state| (state != WRITING).then_some(IDLE);
    (SLOT.state.fetch_update(SeqCst, SeqCst, end) == Ok(WRITTEN)).then(|| {
        // SAFETY: the handler is done, and no other starts until the next question.
        let (sample, length) = unsafe { &*SLOT.sample.get() };
        Sample {
            pc: sample.pc,
            registers: sample.registers,
            stack_start: sample.stack_start,
            stack: sample.stack[..*length].to_vec(),
        }
    })
}

fn action(handler: usize) -> libc::sigaction {
    // SAFETY: all zeros is a valid action.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    action.sa_sigaction = handler;
    action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
    action
}

fn swap(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(libc::SIG_ERR);
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: `new` is the program's own action, or has no handler, or an async-signal-safe one.
    unsafe { libc::sigaction(signal, new, &mut old) };
    old
}

extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    let claim = (SLOT.state).compare_exchange(thread_id(), WRITING, SeqCst, SeqCst);
    if claim.is_err() {
        return;
    }
    // SAFETY: the slot is claimed, errno is this thread's, and the kernel passes a ucontext_t.
    unsafe {
        let errno = *libc::__errno_location();
        let (sample, length) = &mut *SLOT.sample.get();
        let machine = &(*context.cast::<libc::ucontext_t>()).uc_mcontext;
        let (pc, sp) = copy_registers(machine, &mut sample.registers);
        (sample.pc, sample.stack_start) = (pc, sp.saturating_sub(RED_ZONE));
        *length = own_memory::read(sample.stack_start, &mut sample.stack);
        *libc::__errno_location() = errno;
    }
    SLOT.state.store(WRITTEN, SeqCst);
}

/// Returns the instruction pointer and the stack pointer.
#[cfg(target_arch = "x86_64")]
pub(super) fn copy_registers(machine: &libc::mcontext_t, registers: &mut [u64; 32]) -> (u64, u64) {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
    let get = |register: c_int| machine.gregs[register as usize] as u64;
    let named = [
        REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP,
    ];
    let in_order = named.into_iter().chain(REG_R8..REG_R8 + 8);
    for (kept, register) in registers.iter_mut().zip(in_order) {
        *kept = get(register);
    }
    (get(libc::REG_RIP), get(REG_RSP))
}

#[cfg(target_arch = "aarch64")]
pub(super) fn copy_registers(machine: &libc::mcontext_t, registers: &mut [u64; 32]) -> (u64, u64) {
    registers[..31].copy_from_slice(&machine.regs);
    registers[31] = machine.sp;
    (machine.pc, machine.sp)
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) fn copy_registers(_: &libc::mcontext_t, _: &mut [u64; 32]) -> (u64, u64) {
    (0, 0)
}

/// The address at which the thread last faulted, which the kernel puts into every signal's context.
pub(super) fn last_fault(machine: &libc::mcontext_t) -> u64 {
    #[cfg(target_arch = "x86_64")]
    return machine.gregs[libc::REG_CR2 as usize] as u64;
    #[cfg(target_arch = "aarch64")]
    return machine.fault_address;
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    0
}
