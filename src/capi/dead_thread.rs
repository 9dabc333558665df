//! Lets a program or a binding say that one of its threads has died of an error.

use std::ffi::c_char;

use super::boundary::call;
use super::pointers;
use super::status::unhang_status;
use crate::registry::dead_threads;

/// Notes that the thread `name` has died of `error`, a summary of one line. `place` is where it was
/// raised, such as "data.py:31 in read", or NULL. The texts are copied.
///
/// It fails nothing and prints nothing. A report on this rank shows the last few. Any thread may call
/// it, with or without a guard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_thread_died(
    name: *const c_char,
    error: *const c_char,
    place: *const c_char,
) -> unhang_status {
    call(|| {
        // SAFETY: each is a C string or NULL.
        let [name, error, place] = [name, error, place].map(|it| unsafe { pointers::text(it) });
        let name = name.ok_or_else(|| pointers::null("name"))?;
        dead_threads::note(name, error.ok_or_else(|| pointers::null("error"))?, place);
        Ok(())
    })
}
