//! A look at this process's own threads.

use std::ffi::c_char;

use super::boundary::call;
use super::pointers;
use super::status::unhang_status;
use crate::inspect::{self, Native, Options};
use crate::os::output;
use crate::{Error, Status, traceback};

/// Prints `heading` on stderr, and under it a stack in the form of Python's tracebacks.
///
/// That is the stack of the thread with that kernel id, from its job's function on. For 0 it is
/// every thread's Python frames. It needs no GIL, and any thread may call it. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_print_stacks(heading: *const c_char, thread: u32) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        let heading = unsafe { pointers::text(heading) }.unwrap_or_default();
        let stacks = match thread {
            0 => traceback::of_python(),
            _ => traceback::of_jobs(&[thread]),
        };
        output::warn(&format!("{heading}{stacks}"));
        Ok(())
    })
}

/// Writes this process's threads and their stacks as JSON, whose form is not fixed.
///
/// `native` says whose native frames to give: 0 nobody's, 1 sleeping threads', 2 running threads'
/// too, which are sent a signal. What is not known after `timeout_ms` is left out. As with snprintf,
/// `buffer` gets what fits and a NUL, and `*length`, if given, the whole length. Any thread may call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_inspect(
    native: i32,
    timeout_ms: i64,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> unhang_status {
    call(|| {
        let native = match native {
            0 => Native::None,
            1 => Native::Sleeping,
            2 => Native::All,
            _ => {
                return Err(Error::invalid(format!(
                    "native is {native}; pass 0, 1 or 2"
                )));
            }
        };
        let timeout = pointers::timeout(timeout_ms, "timeout_ms")?;
        let snapshot = inspect::snapshot(&Options {
            native,
            timeout,
            ..Options::default()
        });
        let json = serde_json::to_string(&snapshot);
        let json = json.map_err(|why| Error::new(Status::Internal, why.to_string()))?;
        // SAFETY: the caller's pointers are NULL or valid.
        unsafe { pointers::text_out(&json, buffer, capacity, length) }
    })
}
