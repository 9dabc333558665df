//! The C face of once.

use std::ffi::{CStr, c_char, c_void};

use super::boundary::call;
use super::context::unhang_hook_fn;
use super::pointers;
use super::status::unhang_status;
use crate::{Deadline, Result, once};

/// The right to initialise a key, from `unhang_once_begin`.
pub struct unhang_once_claim(once::Claim<'static>);

/// Keys are compared byte for byte: mending or cutting them could make two of them one.
unsafe fn key_bytes<'a>(key: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: a C string or NULL.
    let key = (!key.is_null()).then(|| unsafe { CStr::from_ptr(key) }.to_bytes());
    key.ok_or_else(|| pointers::null("key"))
}

/// Runs `init` on this thread, unless it has already succeeded for `key` in this process.
///
/// No lock is held while it runs, so different keys run side by side and may nest. `context` is only
/// borrowed. A forked child keeps the keys that were done, and starts afresh those that were running.
///
/// Returns `UNHANG_OK` once the key is done; `UNHANG_FAILED` if this call's `init` failed, which lets
/// the next caller try; `UNHANG_TIMEOUT` if another thread is still running it; or `UNHANG_CYCLE`,
/// with a message that names the keys, if the wait could never end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_once(
    key: *const c_char,
    init: unhang_hook_fn,
    context: *mut c_void,
    timeout_ms: i64,
) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        let key = unsafe { key_bytes(key) }?;
        let init = init.ok_or_else(|| pointers::null("init"))?;
        let deadline = Deadline::after(pointers::timeout(timeout_ms, "timeout_ms")?);
        once::call(key, deadline, || {
            // SAFETY: the caller gave this function for this context.
            super::last_error::from_callback("init", || unsafe {
                let _stay = crate::os::thread_sanitizer::outside();
                init(context)
            })
        })
    })
}

/// The first half of `unhang_once`, for callers that would rather not pass a callback.
///
/// On `UNHANG_OK`, `*claim` is NULL if the key is done. Otherwise the caller owns the claim, runs
/// the initialiser, and passes the claim to `unhang_once_end`, all on this thread. The other statuses
/// are `UNHANG_TIMEOUT` and `UNHANG_CYCLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_once_begin(
    key: *const c_char,
    timeout_ms: i64,
    claim: *mut *mut unhang_once_claim,
) -> unhang_status {
    call(|| {
        // SAFETY: each is NULL or valid.
        let (out, key) = unsafe { (pointers::new_handle(claim, "claim")?, key_bytes(key)?) };
        let deadline = Deadline::after(pointers::timeout(timeout_ms, "timeout_ms")?);
        if let Some(claim) = once::begin(key, deadline)? {
            *out = pointers::into_handle(unhang_once_claim(claim));
        }
        Ok(())
    })
}

/// Frees a claim, which may be NULL. If `done` is not 0 the key is done; if it is, the next caller tries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_once_end(claim: *mut unhang_once_claim, done: i32) {
    call(|| {
        // SAFETY: NULL or a claim from `unhang_once_begin`, which the caller gives up.
        let claim = (!claim.is_null()).then(|| unsafe { Box::from_raw(claim) });
        if let Some(claim) = claim.filter(|_| done != 0) {
            claim.0.complete();
        }
        Ok(())
    });
}

/// Frees the memory of a key that is done, so that its next caller initialises it again.
///
/// Returns `UNHANG_OK`, for an unknown key too, or `UNHANG_INVALID` while the key is running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_once_forget(key: *const c_char) -> unhang_status {
    // SAFETY: a C string or NULL.
    call(|| once::forget(unsafe { key_bytes(key) }?))
}
