//! What a handler knows of a signal, kept in atomics so that any other thread may read it.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::os::{interrupt, own_memory};

/// What ends a program that has no handler, and is worth a word on its sender.
pub const ENDINGS: [i32; 2] = [libc::SIGTERM, libc::SIGHUP];

/// A thread's or a process's name, as the kernel keeps it.
type Name = [u8; 16];

/// Who sent a signal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The processor, for this address.
    Fault(u64),
    Kernel,
    ThisProcess,
    /// `pid` is 0 outside this process's namespace, and the name is empty if it had gone.
    Process {
        pid: u32,
        user: u32,
        name: String,
    },
}

#[derive(Clone, Debug)]
pub struct Record {
    pub signal: i32,
    pub source: Source,
    pub thread: u32,
    pub thread_name: String,
    /// The program's handler, or 0.
    pub handler: u64,
    pub pc: u64,
    /// By their DWARF numbers.
    pub registers: [u64; 32],
    /// Where the thread last faulted, which is all that is left of a signal that was raised again.
    pub last_fault: u64,
}

struct Words<const N: usize>([AtomicU64; N]);

impl<const N: usize> Words<N> {
    const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }

    fn store(&self, values: &[u64; N]) {
        for (word, &value) in self.0.iter().zip(values) {
            word.store(value, SeqCst);
        }
    }

    fn load(&self) -> [u64; N] {
        self.0.each_ref().map(|word| word.load(SeqCst))
    }
}

const FAULT: u64 = 1;
const KERNEL: u64 = 2;
const THIS_PROCESS: u64 = 3;
const PROCESS: u64 = 4;

/// One of the above, its address or its pid and user, and its name.
type PackedSource = [u64; 5];

static SOURCE: Words<5> = Words::new();
/// The sender of the last SIGTERM and SIGHUP. One that was held is sent again by this process.
static SENDERS: [Words<5>; 2] = [const { Words::new() }; 2];
static REGISTERS: Words<32> = Words::new();
static REST: Words<6> = Words::new();

fn pack(name: Name) -> [u64; 2] {
    let number = u128::from_le_bytes(name);
    [number as u64, (number >> 64) as u64]
}

fn unpack(low: u64, high: u64) -> String {
    let name = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).trim_end().to_owned()
}

/// Read at once, as `kill` is gone in a moment.
fn name_of(pid: u32) -> Name {
    let (mut path, mut name) = (*b"/proc///////////comm\0", Name::default());
    let (mut rest, mut at) = (pid, 14);
    while rest != 0 && at > 5 {
        path[at] = b'0' + (rest % 10) as u8;
        (rest, at) = (rest / 10, at - 1);
    }
    // SAFETY: a C string, and the kernel writes only within `name`.
    unsafe {
        let fd = libc::open(path.as_ptr().cast(), libc::O_RDONLY | libc::O_CLOEXEC);
        if fd != -1 {
            libc::read(fd, name.as_mut_ptr().cast(), name.len() - 1);
            libc::close(fd);
        }
    }
    name
}

/// The process that sent it, if one did.
pub fn sender(info: &libc::siginfo_t) -> Option<u32> {
    let is_sent = matches!(
        info.si_code,
        libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL
    );
    // SAFETY: the kernel fills in the sender for these codes.
    is_sent.then(|| unsafe { info.si_pid() } as u32)
}

fn source_of(signal: i32, info: Option<&libc::siginfo_t>) -> PackedSource {
    let Some(info) = info else {
        return [THIS_PROCESS, 0, 0, 0, 0];
    };
    match sender(info) {
        Some(pid) if pid == std::process::id() => [THIS_PROCESS, 0, 0, 0, 0],
        Some(pid) => {
            let [low, high] = pack(name_of(pid));
            // SAFETY: it has a sender.
            [
                PROCESS,
                pid.into(),
                unsafe { info.si_uid() }.into(),
                low,
                high,
            ]
        }
        None if sender_of(signal).is_some() || info.si_code == libc::SI_KERNEL => {
            [KERNEL, 0, 0, 0, 0]
        }
        // SAFETY: a fault's code comes with its address.
        None => [FAULT, unsafe { info.si_addr() }.addr() as u64, 0, 0, 0],
    }
}

fn sender_of(signal: i32) -> Option<&'static Words<5>> {
    let index = ENDINGS.iter().position(|&it| it == signal)?;
    SENDERS.get(index)
}

pub fn forget_senders() {
    SENDERS.iter().for_each(|sender| sender.store(&[0; 5]));
}

/// For a signal that would end the process, before it may be held. Async-signal-safe.
pub fn note_sender(signal: i32, info: Option<&libc::siginfo_t>) {
    if let Some(kept) = sender_of(signal) {
        let source = source_of(signal, info);
        if source[0] != THIS_PROCESS || kept.0[0].load(SeqCst) == 0 {
            kept.store(&source);
        }
    }
}

/// Gives the instruction pointer and the last fault's address. Async-signal-safe.
pub fn copy_context(context: *mut c_void, registers: &mut [u64; 32]) -> (u64, u64) {
    // A handler of the program's that calls ours may pass none.
    if own_memory::get::<u8>(context.addr() as u64).is_none() {
        return (0, 0);
    }
    // SAFETY: it is readable, and has come with a true `siginfo_t`, so it is a `ucontext_t`.
    let machine = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext };
    let (pc, _) = interrupt::copy_registers(machine, registers);
    (pc, interrupt::last_fault(machine))
}

/// Only one thread at a time may. Async-signal-safe.
pub fn write(signal: i32, info: Option<&libc::siginfo_t>, context: *mut c_void, handler: u64) {
    let noted = sender_of(signal).map(Words::load);
    SOURCE.store(&noted.unwrap_or_else(|| source_of(signal, info)));
    let (mut name, mut registers) = (Name::default(), [0; 32]);
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let (pc, last_fault) = copy_context(context, &mut registers);
    REGISTERS.store(&registers);
    let [low, high] = pack(name);
    REST.store(&[signal as u64, handler, pc, last_fault, low, high]);
}

/// The signal and the handler of the record. Async-signal-safe.
pub fn signal_and_handler() -> (i32, u64) {
    let [signal, handler, ..] = REST.load();
    (signal as i32, handler)
}

/// It may be torn, if a handler writes meanwhile.
pub fn read(thread: u32) -> Record {
    let [signal, handler, pc, last_fault, low, high] = REST.load();
    Record {
        signal: signal as i32,
        source: match SOURCE.load() {
            [FAULT, address, ..] => Source::Fault(address),
            [KERNEL, ..] => Source::Kernel,
            [PROCESS, pid, user, low, high] => Source::Process {
                pid: pid as u32,
                user: user as u32,
                name: unpack(low, high),
            },
            _ => Source::ThisProcess,
        },
        thread,
        thread_name: unpack(low, high),
        handler,
        pc,
        registers: REGISTERS.load(),
        last_fault,
    }
}
