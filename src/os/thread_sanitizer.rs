//! Keeps ThreadSanitizer from false reports, in a program that was built with it. Elsewhere each
//! function here costs one load.
//!
//! It cannot see this library's atomics, so it would miss the order that they give. So it is told to
//! ignore what the library touches, and that all which a thread did before it came into the library
//! precedes all that any thread does once it has come out.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use super::imports;

type Annotation = unsafe extern "C" fn(*const c_char, c_int, *const c_void);

struct Runtime {
    release: Annotation,
    acquire: Annotation,
    ignore: Annotation,
    heed: Annotation,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

#[used]
#[unsafe(link_section = ".init_array")]
static LOOK_FOR_IT: extern "C" fn() = look_for_it;

extern "C" fn look_for_it() {
    let find = |name: &CStr| {
        // SAFETY: each takes a file and a line, and the first two an address.
        Some(unsafe { std::mem::transmute::<usize, Annotation>(imports::find(name)?) })
    };
    let runtime = || {
        imports::find(c"__tsan_init")?;
        Some(Runtime {
            release: find(c"AnnotateHappensBefore")?,
            acquire: find(c"AnnotateHappensAfter")?,
            ignore: find(c"AnnotateIgnoreWritesBegin")?,
            heed: find(c"AnnotateIgnoreWritesEnd")?,
        })
    };
    let _ = runtime().map(|runtime| RUNTIME.set(runtime));
}

/// A thread's stay on one side of the library's boundary. Dropping it takes the thread back.
pub struct Stay(Option<bool>);

/// The library's own code runs from here on.
#[inline(always)]
pub fn inside() -> Stay {
    Stay(RUNTIME.get().map(|_| cross(true)))
}

/// The program's code runs from here on, or the process ends.
#[inline(always)]
pub fn outside() -> Stay {
    Stay(RUNTIME.get().map(|_| cross(false)))
}

impl Drop for Stay {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.map(cross);
    }
}

/// Gives the side that the thread was on.
#[cold]
fn cross(is_inside: bool) -> bool {
    let was_inside = IS_INSIDE.replace(is_inside);
    if let Some(runtime) = RUNTIME.get() {
        // SAFETY: the address only names the one clock that all threads share.
        let tell = |it: Annotation| unsafe { it(c"".as_ptr(), 0, (&raw const RUNTIME).cast()) };
        tell(runtime.release);
        tell(runtime.acquire);
        match (was_inside, is_inside) {
            (false, true) => tell(runtime.ignore),
            (true, false) => tell(runtime.heed),
            _ => {}
        }
    }
    was_inside
}
