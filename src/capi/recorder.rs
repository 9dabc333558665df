//! The recorder, for a trainer or a wrapper that tells of each engine call as it makes it.

use super::boundary::{call, call_often};
use super::engine_call::{self, unhang_call};
use super::guard_probe::unhang_group;
use super::pointers;
use super::status::{UNHANG_OK, unhang_status};
use crate::calls::{self, Doubt, Registered, Ticket};
use crate::{Error, Result};

/// Records this rank's calls on one group, so that unhang can tell who waits for whom.
pub struct unhang_recorder(pub(super) Registered);

impl unhang_recorder {
    /// A refused call is missing from the record, which must then prove nothing.
    #[inline(always)]
    fn or_incomplete<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.0.doubt(Doubt::Incomplete.into()))
    }
}

/// Starts the record of a group, on which no call has been made yet. It needs no guard.
///
/// Set the group's `name`, `member_count` and `rank`, and `members` and `doubts` if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_recorder_new(
    group: *const unhang_group,
    recorder: *mut *mut unhang_recorder,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers.
        let (place, given, record) = unsafe {
            let place = pointers::new_handle(recorder, "recorder")?;
            let (given, name) = unhang_group::read(group)?;
            (place, given, given.blank_record(name)?)
        };
        if given.entered != 0 || given.awaited != 0 || given.call_count != 0 {
            return Err(Error::invalid(
                "a recorder counts by itself; leave group->entered, awaited and call_count zero",
            ));
        }
        let registered = Registered::new(record.group, record.rank);
        registered.doubt(record.progress.doubts);
        *place = pointers::into_handle(unhang_recorder(registered));
        Ok(())
    })
}

/// Records a call, just before it is made. It allocates nothing, and makes no system call.
///
/// Give a blocking call `UNHANG_CALL_BLOCKED` and an asynchronous one `UNHANG_CALL_PENDING`, and end
/// either with `unhang_recorder_update`. Record every collective and every send on the group, or
/// else add `UNHANG_DOUBT_INCOMPLETE`. A call that is refused adds it, and gets the ticket 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_recorder_add(
    recorder: *const unhang_recorder,
    call: *const unhang_call,
    ticket: *mut u64,
) -> unhang_status {
    call_often(|| {
        // SAFETY: the caller's pointer.
        let recorder = unsafe { pointers::handle(recorder, "recorder") }?;
        let add = || {
            // SAFETY: the caller's pointers.
            unsafe {
                let ticket = pointers::out(ticket, "ticket")?.write(0);
                let (entry, address) = unhang_call::with(call, |call| {
                    Ok((call.entry(recorder.0.size())?, call.return_address.addr()))
                })?;
                *ticket = recorder.0.add(&entry)?.0;
                recorder.0.locate(Ticket(*ticket), address as u64);
            }
            Ok(())
        };
        recorder.or_incomplete(add()).map(|()| UNHANG_OK)
    })
}

/// Gives an open call a new state, one of the `UNHANG_CALL_` constants, and new doubts.
///
/// One thread at a time may use a ticket, and `UNHANG_CALL_DONE` uses it up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_recorder_update(
    recorder: *const unhang_recorder,
    ticket: u64,
    state: i64,
    doubts: u64,
) -> unhang_status {
    call_often(|| {
        // SAFETY: the caller's pointer.
        let recorder = unsafe { pointers::handle(recorder, "recorder") }?;
        let update = || {
            let state = engine_call::state(state, "state")?;
            (recorder.0).update(
                Ticket(ticket),
                state,
                engine_call::doubts(doubts, "doubts")?,
            )
        };
        recorder.or_incomplete(update()).map(|()| UNHANG_OK)
    })
}

/// Adds `UNHANG_DOUBT_` flags to a group's record for good. NULL stands for every recorder that this
/// process has or will have. With a recorder, it also counts this thread among those that use the
/// engine, so give 0 for a call that is not recorded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_recorder_doubt(
    recorder: *const unhang_recorder,
    doubts: u64,
) -> unhang_status {
    call(|| {
        let doubts = engine_call::doubts(doubts, "doubts")?;
        // SAFETY: the caller's pointer.
        match unsafe { recorder.as_ref() } {
            Some(recorder) => recorder.0.doubt(doubts),
            None => calls::doubt_all(doubts),
        }
        Ok(())
    })
}

/// Ends the record of a group that is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_recorder_free(recorder: *mut unhang_recorder) {
    // SAFETY: a handle from `unhang_recorder_new`, or NULL.
    unsafe { pointers::free(recorder) }
}
