//! Each thread's last error: how messages leave the library, and a callback's is picked up.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use super::status::{UNHANG_CANCELLED, UNHANG_OK, unhang_status, unhang_status_name};
use crate::registry::current;
use crate::{Error, Result, Status};

/// cbindgen:ignore
#[derive(Default)]
struct Slot {
    error: Option<Error>,
    /// Counts errors, to tell one that a callback set from an older one.
    serial: u64,
    /// Made on demand, so that a timeout costs no allocation.
    c_message: Vec<u8>,
}

thread_local!(static LAST: RefCell<Slot> = RefCell::default());

/// The slot is gone once a thread's destructors have run, as in an exit handler.
fn with_slot<T>(body: impl FnOnce(&mut Slot) -> T) -> Option<T> {
    LAST.try_with(|slot| body(&mut slot.borrow_mut())).ok()
}

pub(super) fn set(error: Error) {
    // The old detail's release may call the library, so it goes first and outside the borrow.
    drop(take());
    drop(with_slot(|slot| {
        slot.serial += 1;
        slot.error.replace(error)
    }));
}

pub(super) fn take() -> Option<Error> {
    with_slot(|slot| {
        slot.c_message.clear();
        slot.error.take()
    })
    .flatten()
}

/// This thread's last error, which stays as it is.
pub(super) fn get() -> Option<Error> {
    with_slot(|slot| slot.error.clone()).flatten()
}

/// Runs a callback. Any status but OK is a failure, with the error that the callback left.
#[inline]
pub(super) fn from_callback(name: &str, callback: impl FnOnce() -> unhang_status) -> Result<()> {
    let before = with_slot(|slot| slot.serial);
    match callback() {
        UNHANG_OK => Ok(()),
        status => Err(callback_failure(name, status, before)),
    }
}

#[cold]
fn callback_failure(name: &str, status: unhang_status, serial_before: Option<u64>) -> Error {
    if status == UNHANG_CANCELLED {
        current::note_cancellation();
    }
    let is_new = with_slot(|slot| slot.serial) != serial_before;
    match take().filter(|_| is_new) {
        Some(error) if error.status() == Status::Failed => error,
        Some(error) => Error::failed(format!("{name}: {error}")),
        None => {
            // SAFETY: the name is a static C string.
            let status = unsafe { CStr::from_ptr(unhang_status_name(status)) }.to_string_lossy();
            Error::failed(format!(
                "{name} returned {status} with no message; give one with unhang_set_error"
            ))
        }
    }
}

/// The message of this thread's last call that did not return `UNHANG_OK`, as UTF-8, or "".
///
/// The library owns the string. It lasts until this thread's next call into the library.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_last_error() -> *const c_char {
    let message = with_slot(|slot| {
        if slot.c_message.is_empty() {
            let message = slot.error.as_ref().map_or("", Error::message);
            slot.c_message.try_reserve(message.len() + 1).ok()?;
            slot.c_message.extend(
                message
                    .bytes()
                    .map(|byte| if byte == 0 { b' ' } else { byte }),
            );
            slot.c_message.push(0);
        }
        Some(slot.c_message.as_ptr().cast())
    });
    message
        .flatten()
        .unwrap_or(c"(the message could not be kept)".as_ptr())
}

/// Forgets this thread's last error, and lets go of its object.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_clear_error() {
    drop(take());
}
