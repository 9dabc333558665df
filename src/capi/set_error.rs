//! How a callback's failure enters the library, with an object that comes out again unchanged.

use std::ffi::{c_char, c_void};

use super::boundary::{call, call_or};
use super::context::{Context, unhang_context_fn};
use super::status::unhang_status;
use super::{last_error, pointers};
use crate::Error;

/// cbindgen:ignore
struct Detail {
    kind: String,
    object: Context,
}

/// Sets this thread's last error, and returns `UNHANG_FAILED` for a callback to pass on.
///
/// The message is copied. One that is not UTF-8 is mended, and one over 64 KiB is cut and marked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_set_error(message: *const c_char) -> unhang_status {
    // SAFETY: a C string or NULL.
    call(|| Err(Error::failed(unsafe { pointers::message(message) })))
}

/// As `unhang_set_error`, with an object, such as an exception, that travels with the failure.
///
/// `kind` names the object's language, such as "c++" or "python". The library always takes
/// `detail`, and calls `release` on it, from any thread, when the failure's last holder lets go.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_set_error_detail(
    message: *const c_char,
    kind: *const c_char,
    detail: *mut c_void,
    release: unhang_context_fn,
) -> unhang_status {
    call(|| {
        // SAFETY: each is a C string or NULL.
        let (message, kind) = unsafe { (pointers::message(message), pointers::text(kind)) };
        let object = Context::taken(detail, release);
        Err(Error::failed_with(
            message,
            Detail {
                kind: kind.unwrap_or_default(),
                object,
            },
        ))
    })
}

/// The object that came with this thread's last error, or NULL if there is none of this `kind`.
///
/// It is borrowed until this thread's next error or `unhang_clear_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_last_error_detail(kind: *const c_char) -> *mut c_void {
    call_or(std::ptr::null_mut(), || {
        // SAFETY: a C string or NULL.
        let kind = unsafe { pointers::text(kind) }.unwrap_or_default();
        let error = last_error::get();
        let detail = error.as_ref().and_then(Error::detail::<Detail>);
        let detail = detail.filter(|detail| detail.kind == kind);
        Ok(detail.map_or(std::ptr::null_mut(), |detail| detail.object.pointer()))
    })
}
