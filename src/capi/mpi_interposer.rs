//! Binds a program's MPI imports to the wrappers in `bindings/mpi`, which this library holds once
//! for Open MPI's ABI and once for MPICH's. It exports none of them, and links no MPI.
//!
//! The wrappers lie directly on MPI: a call reaches them through the program's own wrappers, or
//! through Fortran's bindings. Whatever could pass them by makes the record incomplete.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::boundary::call_or;
use super::mpi_engine::{Lent, unhang_mpi_engine};
use super::recorder::unhang_recorder;
use super::terminate;
use crate::calls::{self, Doubt, Repeats};
use crate::mpi::unmodified;
use crate::os::fork::PerProcess;
use crate::os::imports::{self, Object};
use crate::os::{loader, output};
use crate::sync::plain::lock;

/// These three are `Abi`, `Wrapper` and `Core` in `bindings/mpi/interposer.c`.
#[repr(C)]
struct Abi {
    /// A symbol that only this ABI has.
    mark: *const c_char,
    wrappers: *const Wrapper,
    wrapper_count: usize,
    load: unsafe extern "C" fn(&Core) -> c_int,
    catch_up: unsafe extern "C" fn(c_int),
}

#[repr(C)]
struct Wrapper {
    /// With its `P`.
    name: *const c_char,
    function: usize,
    real: *const usize,
}

#[repr(C)]
struct Core {
    find: unsafe extern "C" fn(*const c_char) -> usize,
    repeats_of: extern "C" fn(&unhang_recorder) -> &Repeats,
    awaits_mpi: extern "C" fn() -> c_int,
    connect: unsafe extern "C" fn(*const unhang_mpi_engine, *const c_char) -> c_int,
    search: extern "C" fn() -> c_int,
    finalize: extern "C" fn() -> c_int,
    should_wait_in_finalize: extern "C" fn(u64) -> c_int,
}

unsafe extern "C" {
    static unhang_open_mpi_abi: Abi;
    static unhang_mpich_abi: Abi;
}

static CORE: Core = Core {
    find,
    repeats_of,
    awaits_mpi,
    connect,
    search,
    finalize,
    should_wait_in_finalize,
};

/// The ABI whose wrappers are in use. A forked child keeps them.
static BOUND: AtomicPtr<Abi> = AtomicPtr::new(std::ptr::null_mut());

/// Where that MPI lay when its functions were looked up. It may be unloaded until it starts.
static LOADED_AT: AtomicUsize = AtomicUsize::new(0);

/// One rebound import of an object and its wrapper, which show whether it has been loaded afresh.
type Witness = Option<(usize, usize)>;

static SEEN: PerProcess<Mutex<BTreeMap<(usize, u32), Witness>>> = PerProcess::new();

const IN_EVERY_MPI: &CStr = c"PMPI_Comm_rank";

fn bound() -> Option<&'static Abi> {
    // SAFETY: NULL, or one of the two statics.
    unsafe { BOUND.load(SeqCst).as_ref() }
}

impl Abi {
    /// The wrapper for `MPI_x` or `PMPI_x`, if this MPI has that function.
    fn wrapper(&self, name: &CStr) -> Option<usize> {
        let name = name.to_bytes();
        let name = name.strip_prefix(b"P").unwrap_or(name);
        name.starts_with(b"MPI_").then_some(())?;
        // SAFETY: a static table, of C strings and of variables that only `load` writes.
        unsafe {
            let mut all = std::slice::from_raw_parts(self.wrappers, self.wrapper_count).iter();
            let found = all.find(|it| CStr::from_ptr(it.name.add(1)).to_bytes() == name)?;
            (*found.real != 0).then_some(found.function)
        }
    }
}

/// Open MPI's components call it as a program does.
fn is_part_of_mpi(object: &Object) -> bool {
    let is_named = |start: &[u8]| object.file_name().starts_with(start);
    is_named(b"mca_") || is_named(b"libmca_") || object.definition(IN_EVERY_MPI).is_some()
}

fn is_imported(names: &[&CStr]) -> bool {
    let mut is_found = false;
    imports::each_object(|object| {
        is_found = is_found
            || (object.imports())
                .any(|it| names.contains(&it.name) && object.definition(it.name).is_none());
    });
    is_found
}

/// Whether the program can enter a guard, or record its calls, by itself.
pub fn has_its_own_guard() -> bool {
    is_imported(&[
        c"unhang_guard_new",
        c"unhang_guard_new_on_mpi",
        c"unhang_mpi_aborting",
    ])
}

/// Finds the process's MPI, and gives its ABI if the wrappers are to be used with it.
fn choose() -> Option<&'static Abi> {
    static IS_REFUSED: AtomicBool = AtomicBool::new(false);
    let mut places = Vec::new();
    imports::each_object(|object| places.extend(object.definition(IN_EVERY_MPI)));
    if places.len() > 1 && !IS_REFUSED.swap(true, SeqCst) {
        calls::doubt_all(Doubt::Incomplete.into());
        output::warn("the process has loaded two MPIs, so no further library's MPI calls are seen");
    }
    let place = *places.first().filter(|_| !IS_REFUSED.load(SeqCst))?;
    if LOADED_AT.load(SeqCst) == place {
        return bound();
    }
    let (mut library, mut known) = (None, None);
    imports::each_object(|object| {
        if library.is_none() && object.definition(IN_EVERY_MPI).is_some() {
            let name = String::from_utf8_lossy(object.file_name()).into_owned();
            // SAFETY: constants, whose marks are C strings.
            known = unsafe {
                let has_mark = |abi: &&Abi| object.definition(CStr::from_ptr(abi.mark)).is_some();
                [&unhang_open_mpi_abi, &unhang_mpich_abi]
                    .into_iter()
                    .find(has_mark)
            };
            // MPICH can be built for the standard ABI too, and then keeps its own symbols.
            known = known.filter(|_| !name.is_empty() && !name.contains("mpi_abi"));
            library = Some(name);
        }
    });
    let library = library?;
    if bound().is_none() && is_imported(&[c"unhang_mpi_aborting"]) {
        IS_REFUSED.store(true, SeqCst);
        return None;
    }
    let is_the_same = |abi: &&Abi| bound().is_none_or(|bound| std::ptr::eq(bound, *abi));
    // SAFETY: it only looks symbols up.
    let abi = (known.filter(is_the_same)).filter(|abi| unsafe { (abi.load)(&CORE) } != 0);
    if abi.is_none() && !IS_REFUSED.swap(true, SeqCst) && unmodified::awaits_mpi() {
        let library = Some(&*library).filter(|it| !it.is_empty());
        output::warn(&format!(
            "the MPI in {} is neither Open MPI nor MPICH as a shared library, so each rank is \
             guarded alone; to guard the job, build the program with unhang/mpi.h",
            library.unwrap_or("the program")
        ));
    }
    BOUND.store(std::ptr::from_ref(abi?).cast_mut(), SeqCst);
    LOADED_AT.store(place, SeqCst);
    calls::check_with(has_unbound_caller);
    abi
}

/// Rebinds the objects that have been loaded since the last time.
pub fn interpose() {
    let Some(abi) = choose() else { return };
    let (mut listed, mut unloads, mut wanted) = (BTreeSet::new(), 0, BTreeSet::new());
    each_new_caller(|object| {
        listed.insert(object.id());
        unloads = object.unloads();
        let names = object.imports().map(|import| import.name);
        wanted.extend(
            names
                .filter(|it| abi.wrapper(it).is_some())
                .map(CString::from),
        );
    });
    // A call of a function that the program wraps must reach that wrapper, which calls `PMPI_x`.
    let (mut wrapped, mut originals) = (BTreeSet::new(), BTreeMap::new());
    imports::each_object(|object| {
        let defined = wanted.iter();
        let defined = defined.filter_map(|name| Some((name.clone(), object.definition(name)?)));
        match is_part_of_mpi(object) {
            true => originals.extend(defined),
            false => wrapped.extend(defined.map(|(name, _)| name)),
        }
    });
    let mut is_complete = wrapped.iter().all(|name| {
        let beneath = CString::new([b"P", name.to_bytes()].concat()).unwrap_or_default();
        wanted.contains(&beneath) || is_imported(&[&beneath])
    });
    imports::wait_for_the_loader();
    let mut done = Vec::new();
    each_new_caller(|object| {
        if listed.contains(&object.id()) && object.unloads() == unloads {
            let mut witness = None;
            for import in object.imports().filter(|it| !wrapped.contains(it.name)) {
                if let Some((wrapper, &original)) =
                    abi.wrapper(import.name).zip(originals.get(import.name))
                {
                    // SAFETY: the loader has finished with it, and the wrapper is this function's.
                    let is_bound = unsafe { object.rebind(&import, original, wrapper) };
                    is_complete &= is_bound;
                    if is_bound && !import.is_variable {
                        witness = Some((import.address, wrapper));
                    }
                }
            }
            done.push((object.id(), witness));
        }
    });
    if !is_complete {
        calls::doubt_all(Doubt::Incomplete.into());
    }
    lock(SEEN.get()).extend(done);
}

fn each_new_caller(mut visit: impl FnMut(&Object)) {
    let seen = lock(SEEN.get()).clone();
    imports::each_object(|object| {
        let holds = |witness: &Witness| witness.is_none_or(|(at, to)| object.is_bound(at, to));
        if !seen.get(&object.id()).is_some_and(holds) && !is_part_of_mpi(object) {
            visit(object);
        }
    });
}

/// Whether a library that was loaded later calls MPI past the wrappers.
fn has_unbound_caller() -> bool {
    let (mut is_found, Some(abi)) = (false, bound()) else {
        return false;
    };
    each_new_caller(|object| is_found |= object.imports().any(|it| abi.wrapper(it.name).is_some()));
    is_found
}

/// Does what the wrapper of `MPI_Init` does, if that has been missed. This thread may call MPI.
pub fn catch_up(is_at_the_start: bool) {
    // SAFETY: its functions have been loaded.
    bound().inspect(|abi| unsafe { (abi.catch_up)(is_at_the_start.into()) });
}

/// A program holds its own copy of Open MPI's handles, so the first definition is the one in use.
unsafe extern "C" fn find(name: *const c_char) -> usize {
    // SAFETY: a C string.
    imports::find(unsafe { CStr::from_ptr(name) }).unwrap_or(0)
}

extern "C" fn repeats_of(recorder: &unhang_recorder) -> &Repeats {
    recorder.0.repeats()
}

extern "C" fn awaits_mpi() -> c_int {
    // From now on the wrappers hold MPI's addresses for good.
    imports::find(IN_EVERY_MPI).map(loader::keep_loaded);
    call_or(0, || Ok(unmodified::awaits_mpi().into()))
}

unsafe extern "C" fn connect(engine: *const unhang_mpi_engine, library: *const c_char) -> c_int {
    call_or(0, || {
        // SAFETY: the interposer's struct, and a C string.
        let ((engine, place), library) = unsafe { (Lent::read(engine)?, CStr::from_ptr(library)) };
        engine.context.take();
        terminate::catch_without_headers();
        let connected = unmodified::connect(engine, &place, &library.to_string_lossy());
        connected.inspect_err(|why| output::warn(why.message()))?;
        Ok(1)
    })
}

extern "C" fn search() -> c_int {
    call_or(0, || Ok(unmodified::search().into()))
}

extern "C" fn finalize() -> c_int {
    call_or(0, || Ok(unmodified::finalize().into()))
}

extern "C" fn should_wait_in_finalize(waited_ms: u64) -> c_int {
    let waited = Duration::from_millis(waited_ms);
    call_or(0, || Ok(unmodified::should_wait_in_finalize(waited).into()))
}
