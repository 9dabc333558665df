//! Lets a binding's own futures join the list of failures that nobody has collected.

use std::ffi::c_char;

use super::boundary::call;
use super::pointers::{self, handle};
use super::status::unhang_status;
use crate::registry::uncollected::{Uncollected, print_uncollected};

/// An object's first failure, which is printed on stderr unless somebody collects it.
///
/// The library does the same for its own queues, jobs, prefetchers, maps and feeds. There it leaves
/// out what fails after a stop, or in a callback that was given `UNHANG_CANCELLED` or returns it.
pub struct unhang_uncollected(Uncollected);

/// Makes one that has no failure yet. Any thread may use it. The caller frees `*uncollected`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_uncollected_new(
    uncollected: *mut *mut unhang_uncollected,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointer is NULL or valid.
        let uncollected = unsafe { pointers::new_handle(uncollected, "uncollected") }?;
        *uncollected = pointers::into_handle(unhang_uncollected(Uncollected::default()));
        Ok(())
    })
}

/// Copies `report`, and prints it when the handle is freed or the process exits, if it has not been
/// collected by then. After an earlier note or a collect it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_uncollected_note(
    uncollected: *mut unhang_uncollected,
    report: *const c_char,
) -> unhang_status {
    // SAFETY: the caller's pointers are NULL or valid.
    call(|| unsafe {
        handle(uncollected, "uncollected").map(|it| it.0.note(pointers::message(report)))
    })
}

/// Says that somebody has been given the failure. It may come before the note, or be repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_uncollected_collect(
    uncollected: *mut unhang_uncollected,
) -> unhang_status {
    // SAFETY: the caller's pointer is NULL or valid.
    call(|| unsafe { handle(uncollected, "uncollected") }.map(|it| it.0.collect()))
}

/// Frees the handle, and prints the report if it is still owed. A forked child prints nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_uncollected_free(uncollected: *mut unhang_uncollected) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(uncollected) }
}

/// Prints every failure that nobody has collected, as `exit` would. Call it before `_exit` or `exec`.
///
/// None is printed again. It waits at most a second for stderr, and is not for a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_print_uncollected() {
    call(|| {
        print_uncollected();
        Ok(())
    });
}
