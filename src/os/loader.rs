//! Keeps a shared library loaded once we may call its code.
//!
//! It counts as one more `dlopen`, so the program's own `dlclose` succeeds and unloads nothing. We
//! never let go, as the call that frees a library's last callback may come from that very library.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::fork::PerProcess;

const RTLD_DL_LINKMAP: i32 = 2;

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
}

/// For each library that is kept, the addresses that are known to lie in it.
fn kept() -> MutexGuard<'static, Vec<Range<usize>>> {
    static KEPT: PerProcess<Mutex<Vec<Range<usize>>>> = PerProcess::new();
    KEPT.get().lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// Spares most calls the lock.
    static LAST_KEPT: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// False if `address` is in no library, as code that was made at run time is.
pub fn keep_loaded(address: usize) -> bool {
    let (start, end) = LAST_KEPT.get();
    if (start..end).contains(&address) {
        return true;
    }
    let known = kept().iter().find(|it| it.contains(&address)).cloned();
    // Not under our lock, as a library's constructor calls us under the loader's.
    let span = known.or_else(|| open(address).inspect(|span| kept().push(span.clone())));
    span.inspect(|span| LAST_KEPT.set((span.start, span.end)))
        .is_some()
}

/// The file that this library was loaded from. Empty if it is part of the program.
pub fn own_path() -> Option<PathBuf> {
    let (_, map) = locate(own_path as fn() -> _ as usize)?;
    // SAFETY: this code's own object is loaded, and its name is a C string.
    let name = unsafe { CStr::from_ptr((*map).name) };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

/// Whether both addresses lie in one library, which is not the program itself.
pub fn share_a_library(one: usize, other: usize) -> bool {
    // SAFETY: the caller's addresses are in use, so the object is loaded. Its name is a C string.
    locate(one)
        .is_some_and(|found| Some(found) == locate(other) && unsafe { *(*found.1).name } != 0)
}

/// Where the object that has `address` starts, and the loader's record of it.
fn locate(address: usize) -> Option<(usize, *const LinkMap)> {
    let (mut info, mut map) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: any address may be asked about, and success fills both places.
    unsafe {
        let found = libc::dladdr1(address as _, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP);
        (found != 0).then(|| {
            (
                info.assume_init().dli_fbase as usize,
                map.cast_const().cast(),
            )
        })
    }
}

fn open(address: usize) -> Option<Range<usize>> {
    let (start, map) = locate(address)?;
    // SAFETY: the caller has just been given code from this object, so it is loaded. Its name is a
    // C string, empty for the program.
    unsafe {
        if *(*map).name != 0 {
            libc::dlopen((*map).name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        }
        Some(start..((*map).dynamic as usize).max(address + 1))
    }
}
