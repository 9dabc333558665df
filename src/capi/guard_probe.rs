//! What the collective engine tells the guard about this rank.

use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::pointers::{self, SizedStruct};
use super::status::{UNHANG_UNKNOWN, unhang_status};
use crate::guard::{self, Group, Probe, Sample};
use crate::{Error, Result};

/// cbindgen:ignore
const NAME_LIMIT: usize = 64;

/// What the collective engine can tell about this rank. The two counts start as `UNHANG_UNKNOWN`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_probe {
    /// The size of the library's struct.
    pub size: usize,
    /// How many collectives this rank has started. A change counts as a step for the stall report.
    pub collectives: i64,
    /// A finished rank for which this one is waiting in a collective. The job fails as uneven input
    /// if that holds for 3 s, with an unchanged count that is above every finished rank's.
    /// A probe that lists its groups leaves it alone.
    pub waiting_for: i64,
    /// Set by the library: 1 if it has a use for `unhang_probe_add_group` this time, or else 0.
    pub wants_groups: i64,
    /// The library's own.
    pub groups: *mut c_void,
}

/// Where this rank is in one process group's order of collectives.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_group {
    /// `sizeof(unhang_group)`.
    pub size: usize,
    /// From 1 to 64 bytes, the same on all members, and never used for another group of the job.
    pub name: *const c_char,
    /// How many collectives this rank has called or queued on it. Sends and receives must not count.
    pub entered: i64,
    /// The number, from 1, of the oldest one that the trainer is blocked on, or 0.
    pub awaited: i64,
}

// SAFETY: `repr(C)`, `size` first, no padding, and valid when zeroed.
unsafe impl SizedStruct for unhang_group {}

pub(super) fn sample(wants_groups: bool, hook: impl FnOnce(*mut unhang_probe)) -> Sample {
    let mut groups = Vec::<Group>::new();
    let mut found = unhang_probe {
        size: size_of::<unhang_probe>(),
        collectives: UNHANG_UNKNOWN.into(),
        waiting_for: UNHANG_UNKNOWN.into(),
        wants_groups: wants_groups.into(),
        groups: (&raw mut groups).cast(),
    };
    hook(&mut found);
    let probe = Probe {
        collectives: found.collectives.try_into().ok(),
        waiting_for: found.waiting_for.try_into().ok(),
    };
    Sample { probe, groups }
}

fn checked(name: String) -> Result<String> {
    match name.len() {
        1..=NAME_LIMIT => Ok(name),
        length => Err(Error::invalid(format!(
            "a group's name has {length} bytes; give from 1 to {NAME_LIMIT}"
        ))),
    }
}

/// Lists one group, from inside the `probe` hook that was given `probe`.
///
/// The job fails as uneven input if this rank awaits, for 3 s, a collective that a member has left
/// the group without entering. Leave a group out if its count is not exact.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_probe_add_group(
    probe: *mut unhang_probe,
    group: *const unhang_group,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers. `sample` made the probe, and waits for the hook.
        let (groups, given, name) = unsafe {
            let groups = pointers::handle(probe, "probe")?
                .groups
                .cast::<Vec<Group>>()
                .as_mut();
            let given = pointers::handle(group.cast::<usize>(), "group")
                .and(pointers::read_struct(group, "group"))?;
            (groups, given, pointers::text(given.name))
        };
        let groups =
            groups.ok_or_else(|| Error::invalid("probe is not the one that the hook was given"))?;
        let name = checked(name.ok_or_else(|| pointers::null("group->name"))?)?;
        let unhang_group {
            entered, awaited, ..
        } = given;
        if !(0..=entered).contains(&awaited) {
            return Err(Error::invalid(format!(
                "group->awaited is {awaited} and group->entered is {entered}; a rank awaits only a collective that it has entered"
            )));
        }
        groups.push(Group {
            name,
            entered: entered as u64,
            awaited: awaited as u64,
        });
        Ok(())
    })
}

/// Tells the other ranks that this one makes no more collectives on a group. Call it before the group
/// is destroyed, unless an error is on its way out. Finishing the last guard does it for every group.
///
/// It runs the `probe` hook on this thread. NULL stands for every group that the hook lists. Without
/// an active guard it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_leave_group(name: *const c_char) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        guard::leave_group(unsafe { pointers::text(name) }.map(checked).transpose()?);
        Ok(())
    })
}
