//! What the collective engine tells the guard about this rank.

use std::collections::HashSet;
use std::ffi::{c_char, c_void};

use super::boundary::call;
use super::engine_call::{self, unhang_call};
use super::pointers::{self, SizedStruct};
use super::status::{UNHANG_UNKNOWN, unhang_status};
use crate::calls::{self, Call, CallState, GroupRecord, Progress};
use crate::guard::{self, Group, Probe, Sample};
use crate::{Error, Result, text};

/// cbindgen:ignore
const NAME_LIMIT: usize = 64;
/// cbindgen:ignore
const MEMBER_LIMIT: usize = 1 << 24;
/// cbindgen:ignore
const CALL_LIMIT: usize = 256;
/// cbindgen:ignore
const SITE_LIMIT: usize = 256;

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
    /// A finding's summary shows it up to its first '#'.
    pub name: *const c_char,
    /// How many collectives this rank has called or queued on it. Sends and receives must not count.
    pub entered: i64,
    /// The number, from 1, of the oldest one that the trainer is blocked on, or 0.
    pub awaited: i64,
    /// How many members it has. With 0, the fields below are ignored, and unhang cannot tell who
    /// waits for whom in this group.
    pub member_count: usize,
    /// The job's rank of each member, in the group's order. NULL stands for 0, 1, 2 and so on.
    pub members: *const i32,
    /// This rank's rank in the group: its index in `members`.
    pub rank: i64,
    /// `UNHANG_DOUBT_` flags that hold for all of this rank's calls on it.
    pub doubts: u64,
    /// How many `calls` there are, at most 256.
    pub call_count: usize,
    /// An array, in any order, of every call that is pending or blocked, and the last few
    /// collectives. If receives are numbered, it also has the last send to each peer, and the last
    /// receive from each.
    pub calls: *const unhang_call,
}

// SAFETY: `repr(C)`, `size` first, no padding, and valid when zeroed.
unsafe impl SizedStruct for unhang_group {}

impl unhang_group {
    /// A copy of the caller's group, which must not be NULL, and its name.
    pub(super) unsafe fn read(group: *const Self) -> Result<(Self, String)> {
        // SAFETY: the caller's pointers.
        unsafe {
            pointers::handle(group.cast::<usize>(), "group")?;
            let given = pointers::read_struct(group, "group")?;
            let name = pointers::text(given.name).ok_or_else(|| pointers::null("group->name"))?;
            Ok((given, checked(name)?))
        }
    }

    /// Its members and its doubts, with no call yet.
    pub(super) unsafe fn blank_record(&self, name: String) -> Result<GroupRecord> {
        let count = self.member_count;
        if count > MEMBER_LIMIT || !(0..count as i64).contains(&self.rank) {
            return Err(Error::invalid(format!(
                "group->rank is {} and group->member_count is {count}; give this rank's index among at most {MEMBER_LIMIT} members",
                self.rank
            )));
        }
        let members = if self.members.is_null() {
            (0..count as u32).collect()
        } else {
            // SAFETY: the caller's array.
            let given = unsafe { std::slice::from_raw_parts(self.members, count) };
            let mut seen = HashSet::new();
            if let Some(bad) = given.iter().find(|&&rank| rank < 0 || !seen.insert(rank)) {
                return Err(Error::invalid(format!(
                    "group->members has {bad}; give each member's rank in the job, once"
                )));
            }
            given.iter().map(|&rank| rank as u32).collect()
        };
        Ok(GroupRecord {
            group: calls::Group { name, members },
            rank: self.rank as u32,
            progress: Progress {
                doubts: engine_call::doubts(self.doubts, "group->doubts")?,
                ..Progress::default()
            },
        })
    }

    /// All that a probe says of it. The counts have been checked.
    unsafe fn record(&self, name: String) -> Result<GroupRecord> {
        let (entered, awaited) = (self.entered as u64, self.awaited as u64);
        if self.call_count > CALL_LIMIT {
            return Err(Error::invalid(format!(
                "group->call_count is {}; give at most {CALL_LIMIT}",
                self.call_count
            )));
        }
        // SAFETY: the caller's pointers.
        let mut record = unsafe { self.blank_record(name) }?;
        let listed = &mut record.progress.calls;
        let mut next = self.calls;
        for _ in 0..self.call_count {
            // SAFETY: the caller's array, whose elements are as long as their size says.
            let (given, site) = unsafe {
                let given = unhang_call::with(next, |call| Ok(*call))?;
                next = next.byte_add(given.size);
                (given, pointers::text(given.site))
            };
            let mut call = given.entry(self.member_count as u32)?.call(given.number);
            if call.operation.is_collective() && !(1..=entered).contains(&call.number) {
                return Err(Error::invalid(format!(
                    "call->number is {} and group->entered is {entered}; number collectives from 1",
                    call.number
                )));
            }
            call.site = site.map(|site| text::cut(site, SITE_LIMIT));
            listed.push(call);
        }
        let is_awaited =
            |call: &&mut Call| call.operation.is_collective() && call.number == awaited;
        match listed.iter_mut().find(is_awaited) {
            Some(call) => call.state = CallState::Blocked,
            None if awaited > 0 => listed.push(Call {
                number: awaited,
                state: CallState::Blocked,
                ..Call::default()
            }),
            None => {}
        }
        record.progress.entered = entered;
        Ok(record)
    }
}

pub(super) fn sample(wants_groups: bool, hook: impl FnOnce(*mut unhang_probe)) -> Sample {
    let mut sample = Sample::default();
    let mut found = unhang_probe {
        size: size_of::<unhang_probe>(),
        collectives: UNHANG_UNKNOWN.into(),
        waiting_for: UNHANG_UNKNOWN.into(),
        wants_groups: wants_groups.into(),
        groups: (&raw mut sample).cast(),
    };
    hook(&mut found);
    let probe = Probe {
        collectives: found.collectives.try_into().ok(),
        waiting_for: found.waiting_for.try_into().ok(),
    };
    Sample { probe, ..sample }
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
        let (sample, (given, name)) = unsafe {
            let sample = pointers::handle(probe, "probe")?.groups.cast::<Sample>();
            (sample.as_mut(), unhang_group::read(group)?)
        };
        let sample =
            sample.ok_or_else(|| Error::invalid("probe is not the one that the hook was given"))?;
        let unhang_group {
            entered, awaited, ..
        } = given;
        if !(0..=entered).contains(&awaited) {
            return Err(Error::invalid(format!(
                "group->awaited is {awaited} and group->entered is {entered}; a rank awaits only a collective that it has entered"
            )));
        }
        if given.member_count > 0 {
            // SAFETY: the caller's pointers.
            sample.record.push(unsafe { given.record(name.clone()) }?);
        }
        sample.groups.push(Group {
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::engine_call::{UNHANG_OP_ALL_REDUCE, UNHANG_OP_SEND};
    use super::super::status::{UNHANG_INVALID, UNHANG_OK};
    use super::*;
    use crate::calls::Operation;

    fn list(awaited: i64, calls: &[(i64, u64)]) -> (unhang_status, Sample) {
        let members = [6, 4, 2];
        let call = |&(operation, number)| unhang_call {
            size: size_of::<unhang_call>(),
            operation,
            number,
            peer: 2,
            site: c"train.py:9".as_ptr(),
            // SAFETY: valid when zeroed.
            ..unsafe { std::mem::zeroed() }
        };
        let calls: Vec<_> = calls.iter().map(call).collect();
        let group = unhang_group {
            size: size_of::<unhang_group>(),
            name: c"tensor".as_ptr(),
            entered: 7,
            awaited,
            member_count: members.len(),
            members: members.as_ptr(),
            rank: 1,
            doubts: 0,
            call_count: calls.len(),
            calls: calls.as_ptr(),
        };
        let mut status = UNHANG_OK;
        let found = sample(true, |probe| {
            // SAFETY: the hook's probe, and a group that outlives the call.
            status = unsafe { unhang_probe_add_group(probe, &group) }
        });
        (status, found)
    }

    #[test]
    fn a_probe_fills_the_record_and_is_blocked_in_what_it_awaits() {
        let calls = [(UNHANG_OP_ALL_REDUCE, 7), (UNHANG_OP_SEND, 7)];
        let (status, found) = list(7, &calls);
        let [
            GroupRecord {
                group,
                rank: 1,
                progress,
            },
        ] = &found.record[..]
        else {
            panic!("{status}: {:?}", found.record);
        };
        assert!(
            group.members.iter().eq([6, 4, 2]) && progress.entered == 7 && found.groups.len() == 1
        );
        let listed = progress
            .calls
            .iter()
            .map(|it| (it.operation, it.peer, it.state, it.site.as_deref()));
        assert!(listed.eq([
            (
                Operation::AllReduce,
                None,
                CallState::Blocked,
                Some("train.py:9")
            ),
            (
                Operation::Send,
                Some(2),
                CallState::Done,
                Some("train.py:9")
            ),
        ]));

        let unlisted = list(6, &calls).1.record[0].progress.calls[2].clone();
        assert_eq!(
            (unlisted.operation, unlisted.number, unlisted.state),
            (Operation::Other, 6, CallState::Blocked)
        );
    }

    #[test]
    fn a_collective_that_was_not_entered_is_refused_with_its_group() {
        let (status, found) = list(0, &[(UNHANG_OP_ALL_REDUCE, 8)]);
        assert!(status == UNHANG_INVALID && found.record.is_empty() && found.groups.is_empty());
    }
}
