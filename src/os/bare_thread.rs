//! Starts a thread while another is stuck in a library's constructor.
//!
//! That one holds the loader's lock, which Rust's own threads take to register a thread-local's
//! destructor. So the body must use no thread-local that has one.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::join::Joinable;
use super::thread::BlockedSignals;

const STACK: usize = 8 << 20;

type Start = (&'static CStr, Box<dyn FnOnce() + Send>);

/// `None` if the system refuses. It waits while another thread is mapping a library.
pub fn spawn(name: &'static CStr, body: impl FnOnce() + Send + 'static) -> Option<Joinable> {
    extern "C" fn run(start: *mut c_void) -> *mut c_void {
        let _stay = super::thread_sanitizer::inside();
        // SAFETY: the box below, which is now this thread's.
        let (name, body) = *unsafe { Box::from_raw(start.cast::<Start>()) };
        // SAFETY: a C string, of which the kernel takes what fits.
        unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
        let _ = catch_unwind(AssertUnwindSafe(body));
        std::ptr::null_mut()
    }
    let start = Box::into_raw(Box::<Start>::new((name, Box::new(body))));
    let _inherited_by_the_thread = BlockedSignals::asynchronous();
    let (mut options, mut thread) = (MaybeUninit::uninit(), 0);
    // SAFETY: the options are initialised first, and the box goes to the thread or is taken back.
    unsafe {
        libc::pthread_attr_init(options.as_mut_ptr());
        libc::pthread_attr_setstacksize(options.as_mut_ptr(), STACK);
        let refusal = libc::pthread_create(&mut thread, options.as_ptr(), run, start.cast());
        libc::pthread_attr_destroy(options.as_mut_ptr());
        if refusal != 0 {
            drop(Box::from_raw(start));
            return None;
        }
    }
    Some(Joinable(thread))
}
