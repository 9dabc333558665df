//! This process: its host, its owner and its end.

use std::cell::OnceCell;
use std::ffi::{CStr, c_int, c_void};

use super::thread_sanitizer;

unsafe extern "C" {
    #[link_name = "on_exit"]
    fn glibc_on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Flags for opening a file that somebody else may have swapped for a link or a FIFO.
pub const OPEN_WARILY: i32 = libc::O_NOFOLLOW | libc::O_NONBLOCK;

/// The host's name, in printable ASCII.
pub fn host_name() -> String {
    let mut name = [0u8; 65];
    // SAFETY: the length is that of the buffer, less a byte that stays NUL.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    let name = CStr::from_bytes_until_nul(&name).map_or(&[][..], CStr::to_bytes);
    name.iter()
        .map(|&byte| {
            if byte.is_ascii_graphic() {
                byte as char
            } else {
                '?'
            }
        })
        .collect()
}

pub fn user_id() -> u32 {
    // SAFETY: no preconditions.
    unsafe { libc::geteuid() }
}

/// Unlike Rust's thread id, this works in an exit handler.
pub fn thread_id() -> i64 {
    // SAFETY: no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) }
}

/// Calls `handler` with the status that is passed to `exit`.
pub fn on_exit(handler: fn(i32)) {
    extern "C" fn relay(status: c_int, handler: *mut c_void) {
        // SAFETY: it was made from such a function below.
        let handler = unsafe { std::mem::transmute::<*mut c_void, fn(i32)>(handler) };
        let _stay = thread_sanitizer::inside();
        let _ = std::panic::catch_unwind(|| handler(status & 0xff));
    }
    // SAFETY: the library is never unloaded.
    unsafe { glibc_on_exit(relay, handler as *mut c_void) };
}

/// As [`on_exit`], but ahead of every other handler, if it is this thread that calls `exit`.
///
/// `exit` destroys the thread's own values first, and the handler that was added last runs first.
pub fn on_exit_first(handler: fn(i32)) {
    struct AddsHandler(fn(i32));
    impl Drop for AddsHandler {
        fn drop(&mut self) {
            on_exit(self.0);
        }
    }
    thread_local!(static ADDS_HANDLER: OnceCell<AddsHandler> = const { OnceCell::new() });
    let _ = ADDS_HANDLER.try_with(|adds| _ = adds.get_or_init(|| AddsHandler(handler)));
}

/// Calls `handler` if this thread ends while the process goes on, as by `pthread_exit`.
pub fn on_thread_exit(handler: fn()) {
    extern "C" fn relay(handler: *mut c_void) {
        // SAFETY: it was made from such a function below.
        let _ =
            std::panic::catch_unwind(unsafe { std::mem::transmute::<*mut c_void, fn()>(handler) });
    }
    let mut key = 0;
    // SAFETY: the library is never unloaded, and the key is used only if it was made.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(relay)) == 0 {
            libc::pthread_setspecific(key, handler as *const c_void);
        }
    }
}

/// From an exit handler: goes on exiting, with another status.
pub fn change_exit_status(status: i32) -> ! {
    let _stay = thread_sanitizer::outside();
    // SAFETY: glibc allows a nested exit. It runs the handlers that are left, and the last status wins.
    unsafe { libc::exit(status) }
}

/// Ends the process with no handler, no lock and no write.
pub fn exit_now(status: i32) -> ! {
    let _stay = thread_sanitizer::outside();
    // SAFETY: no preconditions.
    unsafe { libc::_exit(status) }
}

/// Flushes C's buffered output. This blocks while another thread holds a stdio lock.
pub fn flush_stdio() {
    // SAFETY: NULL means every stream.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}
