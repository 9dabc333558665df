//! Puts a rank's worker processes into its answer to `unhang status`.

use std::ffi::c_char;

use super::boundary::call;
use super::pointers;
use super::status::unhang_status;
use crate::status::{in_worker, workers};
use crate::{Error, Result, guard, text};

const NAME_LIMIT: usize = 256;

fn process_id(pid: i64) -> Result<u32> {
    let valid = i32::try_from(pid).ok().filter(|&pid| pid > 0);
    let invalid = || Error::invalid(format!("pid is {pid}; pass the worker's process id"));
    valid.map(i32::unsigned_abs).ok_or_else(invalid)
}

/// Shows the process `pid` as part of this rank, under a name such as "worker 2".
///
/// Its stacks are shown once it has called `unhang_child_answer`. If it ends, it is shown as ended,
/// until `unhang_expect_worker_end`. A name that is in use gets a number. It needs no guard, any
/// thread may call it, and it gives `UNHANG_INVALID` for a bad id or no name.
///
/// # Safety
///
/// `name` is a C string or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_add_worker(pid: i64, name: *const c_char) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        let name = unsafe { pointers::text(name) }.filter(|it| !it.is_empty());
        let name = name.ok_or_else(|| Error::invalid("name is empty; pass one to show"))?;
        workers::add(process_id(pid)?, &text::cut(name, NAME_LIMIT));
        Ok(())
    })
}

/// Says that this worker has been told to end. It is shown while it lives, and then forgotten.
///
/// An id that was never added is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_expect_worker_end(pid: i64) -> unhang_status {
    call(|| process_id(pid).map(workers::expect_end))
}

/// Shows the calling thread as waiting for this worker, until it calls this again with 0.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_set_awaited_worker(pid: i64) -> unhang_status {
    call(|| {
        let pid = (pid != 0).then(|| process_id(pid)).transpose();
        pid.map(workers::set_awaited)
    })
}

/// In a worker: gives its stacks whenever its rank is asked, for the rest of its life.
///
/// It starts one thread, which sleeps until then, and answers only this user and root. If `entry`
/// names a function, the main thread's stack is shown from below it, without the frames that a fork
/// has copied from the rank. If the worker crashes, its rank's next failure says where. A second
/// call only covers the handlers for a crash that the worker has installed since. It gives
/// `UNHANG_EXHAUSTED` if the system refuses the thread or its socket.
///
/// # Safety
///
/// `entry` is a C string or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_child_answer(entry: *const c_char) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        let entry = unsafe { pointers::text(entry) };
        in_worker::answer(entry.unwrap_or_default(), guard::last_words_in_a_worker())
    })
}
