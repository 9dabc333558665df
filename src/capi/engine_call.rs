//! One call to the collective engine, as a recorder or a probe is told of it.

use std::ffi::{c_char, c_void};

use super::pointers::{self, SizedStruct};
use super::status::UNHANG_UNKNOWN;
use crate::calls::{CallState, Doubt, Doubts, Entry, Operation};
use crate::{Error, Result};

/// A collective that has no name here. It is compared with nothing.
pub const UNHANG_OP_OTHER: i64 = 0;
/// A send to one peer.
pub const UNHANG_OP_SEND: i64 = 1;
/// A receive from one peer, or from any.
pub const UNHANG_OP_RECEIVE: i64 = 2;
/// A barrier.
pub const UNHANG_OP_BARRIER: i64 = 3;
/// A broadcast from the root.
pub const UNHANG_OP_BROADCAST: i64 = 4;
/// An all-reduce.
pub const UNHANG_OP_ALL_REDUCE: i64 = 5;
/// A reduction to the root.
pub const UNHANG_OP_REDUCE: i64 = 6;
/// An all-gather.
pub const UNHANG_OP_ALL_GATHER: i64 = 7;
/// A gather to the root.
pub const UNHANG_OP_GATHER: i64 = 8;
/// A scatter from the root.
pub const UNHANG_OP_SCATTER: i64 = 9;
/// A reduce-scatter.
pub const UNHANG_OP_REDUCE_SCATTER: i64 = 10;
/// An all-to-all.
pub const UNHANG_OP_ALL_TO_ALL: i64 = 11;
/// A prefix reduction.
pub const UNHANG_OP_SCAN: i64 = 12;
/// A collective that makes a group out of this one, and waits for all members.
pub const UNHANG_OP_NEW_GROUP: i64 = 13;
/// The collective that ends the engine.
pub const UNHANG_OP_FINALIZE: i64 = 14;

/// The call has ended on this rank.
pub const UNHANG_CALL_DONE: i64 = 0;
/// The call is posted, and the rank does not wait for it.
pub const UNHANG_CALL_PENDING: i64 = 1;
/// The rank waits for the call: inside it, in a wait, or by synchronising its stream.
pub const UNHANG_CALL_BLOCKED: i64 = 2;

/// The rank made calls that its record lacks.
pub const UNHANG_DOUBT_INCOMPLETE: u64 = 1;
/// A second thread has called the engine. A recorder notices this by itself.
pub const UNHANG_DOUBT_OTHER_THREAD: u64 = 2;
/// The call is asynchronous, and the rank is only thought to wait for it.
pub const UNHANG_DOUBT_NOT_WAITED_FOR: u64 = 4;
/// The wait ends with any one of the calls that it is blocked in.
pub const UNHANG_DOUBT_ANY_REQUEST: u64 = 8;
/// The wait has a limit of its own. The engine's default timeout is none.
pub const UNHANG_DOUBT_OWN_LIMIT: u64 = 16;
/// The program shortened the group's timeout, and so may mean to recover.
pub const UNHANG_DOUBT_SHORT_TIMEOUT: u64 = 32;
/// The collective may end here before all members have entered it, as when some give no data.
pub const UNHANG_DOUBT_MAY_NOT_WAIT: u64 = 64;
/// The group's sends and receives are not all counted.
pub const UNHANG_DOUBT_UNCOUNTED: u64 = 128;

/// cbindgen:ignore
const _: () = assert!(
    Operation::Other as i64 == UNHANG_OP_OTHER
        && Operation::Send as i64 == UNHANG_OP_SEND
        && Operation::Receive as i64 == UNHANG_OP_RECEIVE
        && Operation::Barrier as i64 == UNHANG_OP_BARRIER
        && Operation::Broadcast as i64 == UNHANG_OP_BROADCAST
        && Operation::AllReduce as i64 == UNHANG_OP_ALL_REDUCE
        && Operation::Reduce as i64 == UNHANG_OP_REDUCE
        && Operation::AllGather as i64 == UNHANG_OP_ALL_GATHER
        && Operation::Gather as i64 == UNHANG_OP_GATHER
        && Operation::Scatter as i64 == UNHANG_OP_SCATTER
        && Operation::ReduceScatter as i64 == UNHANG_OP_REDUCE_SCATTER
        && Operation::AllToAll as i64 == UNHANG_OP_ALL_TO_ALL
        && Operation::Scan as i64 == UNHANG_OP_SCAN
        && Operation::NewGroup as i64 == UNHANG_OP_NEW_GROUP
        && Operation::Finalize as i64 == UNHANG_OP_FINALIZE
        && CallState::Done as i64 == UNHANG_CALL_DONE
        && CallState::Pending as i64 == UNHANG_CALL_PENDING
        && CallState::Blocked as i64 == UNHANG_CALL_BLOCKED
        && 1 << Doubt::Incomplete as u64 == UNHANG_DOUBT_INCOMPLETE
        && 1 << Doubt::OtherThread as u64 == UNHANG_DOUBT_OTHER_THREAD
        && 1 << Doubt::NotWaitedFor as u64 == UNHANG_DOUBT_NOT_WAITED_FOR
        && 1 << Doubt::AnyRequest as u64 == UNHANG_DOUBT_ANY_REQUEST
        && 1 << Doubt::OwnLimit as u64 == UNHANG_DOUBT_OWN_LIMIT
        && 1 << Doubt::ShortTimeout as u64 == UNHANG_DOUBT_SHORT_TIMEOUT
        && 1 << Doubt::MayNotWait as u64 == UNHANG_DOUBT_MAY_NOT_WAIT
        && 1 << Doubt::Uncounted as u64 == UNHANG_DOUBT_UNCOUNTED
);

/// One call to the engine. Give only what the engine requires to be equal on all members: ranks that
/// are stuck in calls that differ are a proven mismatch, which ends the job.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_call {
    /// `sizeof(unhang_call)`.
    pub size: usize,
    /// One of the `UNHANG_OP_` constants.
    pub operation: i64,
    /// One of the `UNHANG_CALL_` constants.
    pub state: i64,
    /// The root, or the peer of a send or a receive, as a rank in the group. `UNHANG_UNKNOWN` for a
    /// root that is not known, and for a receive from any source. Other operations ignore it.
    pub peer: i32,
    /// A send's or a receive's tag. A receive that takes any has a negative one.
    pub tag: i32,
    /// A collective's size, or 0 if members may differ in it.
    pub bytes: u64,
    /// The name of a collective's type, or empty if members may differ in it. It may fill the array.
    pub datatype: [c_char; 16],
    /// `UNHANG_DOUBT_` flags. A wait with a doubt is reported, and never ends the job.
    pub doubts: u64,
    /// For a probe only, as a recorder counts by itself. From 1: a collective's place in the group's
    /// order, or a send's or a receive's place among this rank's with that peer. A send or a receive
    /// that is not counted has 0.
    pub number: u64,
    /// For a probe only: where the program made the call, such as "train.py:93", or NULL.
    pub site: *const c_char,
    /// For a recorder only: the address that the call returns to, as `__builtin_return_address(0)`
    /// gives it in a wrapper, or NULL. It gives the line of a rank that spins in the engine.
    pub return_address: *const c_void,
}

// SAFETY: `repr(C)`, `size` first, no padding, and valid when zeroed.
unsafe impl SizedStruct for unhang_call {}

/// cbindgen:ignore
const KNOWN_DOUBTS: u64 = (UNHANG_DOUBT_UNCOUNTED << 1) - 1;

#[inline(always)]
pub(super) fn doubts(given: u64, name: &str) -> Result<Doubts> {
    match given {
        0..=KNOWN_DOUBTS => Ok(Doubts(given as u16)),
        _ => Err(unknown(name, given as i64, "UNHANG_DOUBT_")),
    }
}

#[inline]
pub(super) fn state(given: i64, name: &str) -> Result<CallState> {
    CallState::from_code(given as u64).ok_or_else(|| unknown(name, given, "UNHANG_CALL_"))
}

#[cold]
fn unknown(name: &str, given: i64, prefix: &str) -> Error {
    Error::invalid(format!("{name} is {given}; use the {prefix} constants"))
}

#[cold]
fn no_member(peer: i32, members: u32) -> Error {
    Error::invalid(format!(
        "call->peer is {peer}; give a rank in the group, which has {members} members"
    ))
}

impl unhang_call {
    /// Runs `body` on the caller's call, which must not be NULL. A copy would cost more than all the
    /// rest of recording it, so only a struct of another release is copied.
    #[inline(always)]
    pub(super) unsafe fn with<T>(
        call: *const Self,
        body: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let copy;
        // SAFETY: NULL, or a struct that is as long as its size says.
        body(unsafe {
            if *pointers::handle(call.cast::<usize>(), "call")? == size_of::<Self>() {
                &*call
            } else {
                copy = pointers::read_struct(call, "call")?;
                &copy
            }
        })
    }

    /// The call, checked, for a group of `members` ranks.
    #[inline(always)]
    pub(super) fn entry(&self, members: u32) -> Result<Entry> {
        let operation = Operation::from_code(self.operation as u64)
            .ok_or_else(|| unknown("call->operation", self.operation, "UNHANG_OP_"))?;
        let peer = match self.peer {
            _ if !operation.has_peer() => None,
            UNHANG_UNKNOWN if operation != Operation::Send => None,
            peer if (peer as u32) < members => Some(peer as u32),
            peer => return Err(no_member(peer, members)),
        };
        Ok(Entry {
            operation,
            peer,
            tag: self
                .tag
                .try_into()
                .ok()
                .filter(|_| !operation.is_collective()),
            bytes: self.bytes,
            datatype: self.datatype.map(|byte| byte.to_ne_bytes()[0]),
            state: state(self.state, "call->state")?,
            doubts: doubts(self.doubts, "call->doubts")?,
        })
    }
}
