//! Protected sections.

use super::boundary::call;
use super::guard::{required, unhang_guard};
use super::pointers;
use super::status::unhang_status;
use crate::Result;
use crate::guard::{self, Protection, Section};

/// A section flag: it needs every rank, so it holds nothing once one has failed.
pub const UNHANG_PROTECT_COLLECTIVE: u64 = 1;
/// A section flag: it goes on while its thread does other things, as an asynchronous save does.
/// Leaving the guard waits for it, and a step on that thread still reports a failure.
pub const UNHANG_PROTECT_BACKGROUND: u64 = 2;
/// A section flag, with `UNHANG_PROTECT_COLLECTIVE`: it needs only the other ranks' background
/// threads, so it does hold the exit after an error. After a lost rank or a stall it holds nothing.
pub const UNHANG_PROTECT_SURVIVES_ERRORS: u64 = 4;

/// An open protected section.
pub struct unhang_section(#[expect(dead_code, reason = "it acts when dropped")] Section);

unsafe fn open(
    limit_ms: i64,
    flags: u64,
    section: *mut *mut unhang_section,
    protect: impl FnOnce(&Protection) -> Result<Option<Section>>,
) -> unhang_status {
    super::rendezvous_poll::run();
    call(|| {
        // SAFETY: the caller's pointer.
        let out = unsafe { pointers::new_handle(section, "section") }?;
        pointers::flags(
            flags,
            UNHANG_PROTECT_COLLECTIVE | UNHANG_PROTECT_BACKGROUND | UNHANG_PROTECT_SURVIVES_ERRORS,
            "flags",
        )?;
        let protection = Protection {
            limit: pointers::limit(limit_ms, "limit_ms")?,
            is_collective: flags & UNHANG_PROTECT_COLLECTIVE != 0,
            survives_errors: flags & UNHANG_PROTECT_SURVIVES_ERRORS != 0,
            is_background: flags & UNHANG_PROTECT_BACKGROUND != 0,
        };
        if let Some(opened) = protect(&protection)? {
            *out = pointers::into_handle(unhang_section(opened));
        }
        Ok(())
    })
}

/// Opens a section, such as a checkpoint, that holds back SIGTERM and, after a failure, the exit of
/// every rank. The caller frees `*section`, which is NULL if the guard is disabled.
///
/// `limit_ms` runs from the failure, and 0 is the guard's own limit. Until the section ends, a step
/// on this thread reports no failure, and read-ahead is not cancelled. On the main thread, one that
/// is not collective also holds back the first SIGINT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_guard_protect(
    guard: *mut unhang_guard,
    limit_ms: i64,
    flags: u64,
    section: *mut *mut unhang_section,
) -> unhang_status {
    // SAFETY: the caller's pointers.
    unsafe {
        open(limit_ms, flags, section, |protection| {
            required(guard)?.protect(protection)
        })
    }
}

/// `unhang_guard_protect` on the active guard. Without one, it gives `UNHANG_OK` and NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_protect(
    limit_ms: i64,
    flags: u64,
    section: *mut *mut unhang_section,
) -> unhang_status {
    // SAFETY: the caller's pointer.
    unsafe {
        open(limit_ms, flags, section, |protection| {
            Ok(guard::protect(protection))
        })
    }
}

/// Ends a section, from any thread. A SIGTERM that was held is delivered now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_section_free(section: *mut unhang_section) {
    // SAFETY: a live handle or NULL.
    unsafe { pointers::free(section) }
}
