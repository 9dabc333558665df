//! Keeps a shared library loaded while we may still call its code.
//!
//! A hold counts as one more `dlopen`, so the program's own `dlclose` succeeds and takes effect
//! later. Dropping a hold never unloads: that runs the library's destructors, so it is left to
//! [`unload_unused`], on one of the program's threads.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::fork::PerProcess;
use super::thread;

const RTLD_DL_LINKMAP: i32 = 2;
const DT_FLAGS_1: usize = 0x6fff_fffb;
const DF_1_NODELETE: usize = 8;

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
}

struct Library {
    /// Addresses that are known to lie in it.
    span: Range<usize>,
    /// From `dlopen`. The program itself, and a library that is never unloaded, need none.
    handle: Option<usize>,
}

static LIBRARIES: PerProcess<Mutex<Vec<Arc<Library>>>> = PerProcess::new();

fn libraries() -> MutexGuard<'static, Vec<Arc<Library>>> {
    LIBRARIES
        .get()
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// Spares the lock for code that can never be unloaded, which is most.
    static LAST_PERMANENT: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// Keeps some code loaded.
#[derive(Clone)]
pub struct Hold(Option<Arc<Library>>);

/// Gives a [`Hold`] again for as long as the library has not been let go.
pub struct WeakHold(Option<Weak<Library>>);

impl Hold {
    /// None if `address` is in no library, as code that was made at run time is.
    pub fn on(address: usize) -> Option<Self> {
        let (start, end) = LAST_PERMANENT.get();
        if (start..end).contains(&address) {
            return Some(Self(None));
        }
        let has_it = |library: &&Arc<Library>| library.span.contains(&address);
        let known = libraries().iter().find(has_it).cloned();
        // Not under our lock, as a library's constructor calls us under the loader's.
        let library = known.or_else(|| {
            let opened = Arc::new(Library::open(address)?);
            libraries().push(Arc::clone(&opened));
            Some(opened)
        })?;
        if library.handle.is_none() {
            LAST_PERMANENT.set((library.span.start, library.span.end));
        }
        Some(Self(library.handle.map(|_| library.clone())))
    }

    pub fn downgrade(&self) -> WeakHold {
        WeakHold(self.0.as_ref().map(Arc::downgrade))
    }
}

impl WeakHold {
    pub fn is_alive(&self) -> bool {
        self.0.as_ref().is_none_or(|it| it.strong_count() > 0)
    }

    pub fn upgrade(&self) -> Option<Hold> {
        match &self.0 {
            Some(library) => library.upgrade().map(|library| Hold(Some(library))),
            None => Some(Hold(None)),
        }
    }
}

/// Lets go of the libraries that nothing holds. On a thread of ours it does nothing.
pub fn unload_unused() {
    if thread::is_ours() {
        return;
    }
    // Never waits: a signal handler that calls `exit` may have interrupted the lock's owner.
    let Ok(mut libraries) = LIBRARIES.get().try_lock() else {
        return;
    };
    let is_unused = |it: &mut Arc<Library>| it.handle.is_some() && Arc::strong_count(it) == 1;
    let unused: Vec<_> = libraries.extract_if(.., is_unused).collect();
    drop(libraries);
    drop(unused);
}

/// The file that this library was loaded from. Empty if it is part of the program.
pub fn own_path() -> Option<PathBuf> {
    let (_, map) = locate(own_path as fn() -> _ as usize)?;
    // SAFETY: this code's own object is loaded, and its name is a C string.
    let name = unsafe { CStr::from_ptr((*map).name) };
    Some(OsStr::from_bytes(name.to_bytes()).into())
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

impl Library {
    fn open(address: usize) -> Option<Self> {
        let (start, map) = locate(address)?;
        // SAFETY: the caller has just been given code from this object, so it is loaded.
        let map = unsafe { &*map };
        // SAFETY: as above, and the name is a C string.
        let handle = (!is_permanent(map))
            .then(|| unsafe { libc::dlopen(map.name, libc::RTLD_LAZY | libc::RTLD_NOLOAD) });
        Some(Self {
            span: start..(map.dynamic as usize).max(address + 1),
            handle: handle.map(|handle| handle as usize),
        })
    }
}

fn is_permanent(map: &LinkMap) -> bool {
    // SAFETY: the name is a C string, empty for the program. The dynamic section ends with a zero.
    unsafe {
        *map.name == 0
            || (0..)
                .map(|index| *map.dynamic.add(index))
                .take_while(|&[tag, _]| tag != 0)
                .any(|[tag, flags]| tag == DT_FLAGS_1 && flags & DF_1_NODELETE != 0)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // A library that first called us from its destructors has gone in spite of the hold.
        let loaded = locate(self.span.start).map(|(_, map)| map as usize);
        if let Some(handle) = self.handle.filter(|&handle| loaded == Some(handle)) {
            // SAFETY: the handle is from `dlopen`, and this is its one `dlclose`.
            unsafe { libc::dlclose(handle as *mut c_void) };
        }
    }
}
