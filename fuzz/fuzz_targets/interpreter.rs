//! A real interpreter's stacks, read through memory that the input mangles: the reader neither
//! panics nor loops. `FUZZ_LIBPYTHON` names the interpreter's library. With `FUZZ_NATIVE` set,
//! the unwinder and the ELF and DWARF readers run too, a hundred times more slowly.

#![no_main]

use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use unhang::inspect::{self, Native, Options, Snapshot};

const PROGRAM: &CStr = c"
import asyncio, threading
parked, never = threading.Semaphore(0), threading.Event()
def park():
    parked.release()
    never.wait()
def générateur(depth):
    yield from générateur(depth - 1) if depth else [park()]
async def 协程():
    park()
for body in (lambda: list(générateur(3)), lambda: asyncio.run(协程())):
    threading.Thread(target=body, name='fil é', daemon=True).start()
    parked.acquire()
";

struct Mangling {
    /// Which read, which word of it, how, and with what.
    plan: Vec<(u16, u16, u8, u64)>,
    reads: Vec<u64>,
    /// A word stays mangled for later reads, unless the plan tears it.
    words: Vec<(u64, u64)>,
}

static MANGLING: Mutex<Mangling> = Mutex::new(Mangling {
    plan: Vec::new(),
    reads: Vec::new(),
    words: Vec::new(),
});

fn mangle(address: u64, bytes: &mut [u8]) {
    let Mangling { plan, reads, words } = &mut *MANGLING.lock().unwrap();
    reads.push(address);
    for &(at, word) in words.iter() {
        let rest = bytes.get_mut(at.wrapping_sub(address) as usize..);
        let pairs = rest.into_iter().flatten().zip(word.to_ne_bytes());
        pairs.for_each(|(byte, new)| *byte = new);
    }
    for &(_, word, how, value) in plan.iter().filter(|it| usize::from(it.0) == reads.len()) {
        let offset = usize::from(word) % bytes.len().div_ceil(8).max(1) * 8;
        let place = &mut bytes[offset..];
        let mut old = [0; 8];
        old.iter_mut()
            .zip(&*place)
            .for_each(|(to, from)| *to = *from);
        let old = u64::from_ne_bytes(old);
        let new = match how % 5 {
            0 => value,
            1 => old ^ (1 << (value % 64)),
            2 => old.wrapping_add_signed((value as i16).into()),
            3 => u64::MAX - value % 256,
            // A pointer to what was read before makes a loop, or an object of the wrong type.
            _ => reads[value as usize % reads.len()],
        };
        (place.iter_mut().zip(new.to_ne_bytes())).for_each(|(byte, new)| *byte = new);
        words.extend((how < 128).then_some((address + offset as u64, new)));
    }
}

fn snapshot(with_native: bool, plan: Vec<(u16, u16, u8, u64)>) -> Snapshot {
    let (reads, words) = (Vec::new(), Vec::new());
    *MANGLING.lock().unwrap() = Mangling { plan, reads, words };
    inspect::snapshot(&Options {
        native: if with_native {
            Native::Sleeping
        } else {
            Native::None
        },
        // A loop then shows as libFuzzer's timeout.
        timeout: Duration::from_secs(3600),
        ..Options::default()
    })
}

fn start_python() {
    let path = std::env::var_os("FUZZ_LIBPYTHON").expect("FUZZ_LIBPYTHON names a libpython");
    // SAFETY: these are CPython's functions, called as its manual says, and it stays loaded.
    unsafe {
        let python = Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL).unwrap();
        python
            .get::<extern "C" fn(i32)>(b"Py_InitializeEx")
            .unwrap()(0);
        let run = python.get::<extern "C" fn(*const c_char) -> i32>(b"PyRun_SimpleString");
        assert_eq!(run.unwrap()(PROGRAM.as_ptr()), 0);
        python
            .get::<extern "C" fn() -> usize>(b"PyEval_SaveThread")
            .unwrap()();
        std::mem::forget(python);
    }
    unhang::fuzzing::MANGLER.set(mangle).unwrap();
    let whole = snapshot(false, Vec::new());
    let mut frames = whole.threads.iter().flat_map(|it| &it.stack.frames);
    assert!(frames.any(|it| it.function == "协程"), "{whole:?}");
}

libfuzzer_sys::fuzz_target!(init: start_python(), |plan: Vec<(u16, u16, u8, u64)>| {
    let mut plan = plan;
    plan.iter_mut().for_each(|it| it.0 %= 2048);

    let mangled = snapshot(std::env::var_os("FUZZ_NATIVE").is_some(), plan);
    for frame in mangled.threads.iter().flat_map(|it| &it.stack.frames) {
        assert!(frame.function.len() + frame.file.as_ref().map_or(0, String::len) < 1 << 14);
    }
});
