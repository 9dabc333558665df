//! Records one group's calls as they are made, with no allocation. A reader takes no lock, never
//! delays a caller, and never sees half a call.
//!
//! It is a sequence lock: `version` is odd while a call is being added. Every store inside it is
//! `Release` and every load of a reader is `Acquire`, so a reader that sees one of them also sees
//! that the version has moved. A later change to a call is one store to one word, and needs no lock.
//! So is a repeat of the last collective, which is what a loop of tiny ones makes.

use std::array;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Call, CallState, Doubt, Doubts, Operation, Progress};
use crate::sync::{AtomicU64, yield_now};

/// How many collectives, open calls and directions to peers are kept.
const SIZES: [usize; 3] = if cfg!(loom) { [1, 1, 1] } else { [16, 64, 128] };
const PROBES: usize = 8;
const TRIES: usize = if cfg!(loom) { 1 } else { 200 };
/// The slot of a call that found none free.
const NO_SLOT: u64 = 0xff;

/// A call as it is recorded. See [`Call`].
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Entry {
    pub operation: Operation,
    pub peer: Option<u32>,
    pub tag: Option<u32>,
    /// 0 if it is not to be compared.
    pub bytes: u64,
    /// Text, up to the first zero.
    pub datatype: [u8; 16],
    pub state: CallState,
    pub doubts: Doubts,
}

impl Entry {
    /// The call that it stands for, with this number.
    pub fn call(&self, number: u64) -> Call {
        let name = self.datatype.split(|&byte| byte == 0).next();
        let name = name.filter(|name| !name.is_empty());
        Call {
            operation: self.operation,
            number,
            peer: self.peer,
            tag: self.tag,
            bytes: (self.bytes > 0).then_some(self.bytes),
            datatype: name.map(|name| String::from_utf8_lossy(name).into_owned()),
            state: self.state,
            doubts: self.doubts,
            site: None,
        }
    }
}

/// Names an open call: the version that added it, and its slot in the low byte. 0 names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

#[inline]
fn pack(value: Option<u32>) -> u64 {
    value.map_or(0, |value| value.wrapping_add(1).into())
}

fn unpack(word: u64) -> Option<u32> {
    (word as u32).checked_sub(1)
}

/// A ticket in the high 46 bits, which wrap harmlessly, then the doubts, then the state.
#[inline]
fn status(ticket: Ticket, state: CallState, doubts: Doubts) -> u64 {
    ticket.0 << 18 | u64::from(doubts.0) << 2 | state as u64
}

#[derive(Default)]
struct Stored([AtomicU64; 6]);

impl Stored {
    #[inline]
    fn write(&self, entry: &Entry, number: u64) {
        let datatype = u128::from_le_bytes(entry.datatype);
        let words = [
            number,
            entry.operation as u64,
            pack(entry.peer) << 32 | pack(entry.tag),
            entry.bytes,
            datatype as u64,
            (datatype >> 64) as u64,
        ];
        for (place, word) in self.0.iter().zip(words) {
            place.store(word, Release);
        }
    }

    fn read(&self, status: u64) -> Call {
        let [number, operation, ends, bytes, low, high] =
            self.0.each_ref().map(|word| word.load(Acquire));
        let entry = Entry {
            operation: Operation::from_code(operation).unwrap_or_default(),
            peer: unpack(ends >> 32),
            tag: unpack(ends),
            bytes,
            datatype: (u128::from(high) << 64 | u128::from(low)).to_le_bytes(),
            state: CallState::from_code(status & 3).unwrap_or_default(),
            doubts: Doubts((status >> 2) as u16),
        };
        entry.call(number)
    }
}

/// Blocking collectives that equal the group's last one, have no doubts, and are on the same thread.
/// `REPEAT` in `bindings/mpi/unhang_mpi.c` writes these two words itself, as a call costs too much.
#[derive(Default)]
#[repr(C)]
pub struct Repeats {
    /// Twice the number that there have ever been, plus 1 while the rank is in the latest.
    count: AtomicU64,
    address: AtomicU64,
}

#[cfg(test)]
impl Repeats {
    pub fn enter(&self, address: u64) {
        self.address.store(address, Relaxed);
        self.count.store(self.count.load(Relaxed) + 3, Release);
    }

    pub fn leave(&self) {
        self.count.store(self.count.load(Relaxed) - 1, Release);
    }
}

/// One group's calls on this rank.
pub struct Recorder {
    version: AtomicU64,
    entered: AtomicU64,
    doubts: AtomicU64,
    pub(super) repeats: Repeats,
    /// How many of them `entered` and `history` have.
    folded: AtomicU64,
    /// Open calls that have no slot.
    unlisted: AtomicU64,
    history: [Stored; SIZES[0]],
    /// A status, and its call.
    open: [(AtomicU64, Stored); SIZES[1]],
    /// Where the program made each open call, or 0. It is only shown, so it is read with no lock.
    addresses: [AtomicU64; SIZES[1]],
    /// A hash table from a peer and a direction to the number of calls.
    counts: [(AtomicU64, AtomicU64); SIZES[2]],
}

impl Default for Recorder {
    fn default() -> Self {
        Self {
            version: AtomicU64::new(0),
            entered: AtomicU64::new(0),
            doubts: AtomicU64::new(0),
            repeats: Repeats::default(),
            folded: AtomicU64::new(0),
            unlisted: AtomicU64::new(0),
            history: Default::default(),
            open: array::from_fn(|_| Default::default()),
            addresses: array::from_fn(|_| AtomicU64::new(0)),
            counts: array::from_fn(|_| Default::default()),
        }
    }
}

impl Recorder {
    /// Adds a call. Unless it is done already, the ticket must be brought to [`CallState::Done`].
    #[inline]
    pub fn add(&self, entry: &Entry) -> Ticket {
        let lock = |version: u64| (version & 1 == 0).then_some(version + 1);
        let version = loop {
            match self.version.fetch_update(Acquire, Relaxed, lock) {
                Ok(version) => break version + 2,
                Err(_) => yield_now(),
            }
        };
        let number = if entry.operation.is_collective() {
            if self.repeats.count.load(Relaxed) / 2 != self.folded.load(Relaxed) {
                self.fold();
            }
            let number = self.entered.load(Relaxed) + 1;
            self.entered.store(number, Release);
            self.history[number as usize % SIZES[0]].write(entry, number);
            number
        } else {
            self.count(entry)
        };
        let ticket = match entry.state {
            CallState::Done => Ticket(0),
            _ => self.list(entry, number, version),
        };
        self.version.store(version, Release);
        ticket
    }

    /// Writes the repeats into the history, as another collective is about to follow them.
    #[inline(never)]
    fn fold(&self) {
        let (last, repeats) = (
            self.entered.load(Relaxed),
            self.repeats.count.load(Relaxed) / 2,
        );
        let entered = last + repeats - self.folded.load(Relaxed);
        let place = |number: u64| &self.history[number as usize % SIZES[0]].0;
        let mut words = place(last).each_ref().map(|word| word.load(Relaxed));
        for number in (last + 1..=entered).rev().take(SIZES[0]) {
            words[0] = number;
            (place(number).iter().zip(words)).for_each(|(place, word)| place.store(word, Release));
        }
        self.entered.store(entered, Release);
        self.folded.store(repeats, Release);
    }

    #[inline]
    fn count(&self, entry: &Entry) -> u64 {
        let key = (pack(entry.peer) + 1) << 1 | u64::from(entry.operation == Operation::Send);
        // Peers are often a power of two apart.
        let home = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57) as usize;
        for (holder, count) in (home..home + PROBES).map(|at| &self.counts[at % SIZES[2]]) {
            if [0, key].contains(&holder.load(Relaxed)) {
                let number = count.load(Relaxed) + 1;
                holder.store(key, Release);
                count.store(number, Release);
                return number;
            }
        }
        self.doubt(Doubt::Uncounted.into());
        0
    }

    #[inline]
    fn list(&self, entry: &Entry, number: u64, version: u64) -> Ticket {
        let Some(slot) = (self.open.iter()).position(|slot| slot.0.load(Acquire) & 3 == 0) else {
            self.unlisted.fetch_add(1, Release);
            return Ticket(NO_SLOT);
        };
        let ticket = Ticket(version << 8 | slot as u64);
        let (word, stored) = &self.open[slot];
        stored.write(entry, number);
        word.store(status(ticket, entry.state, entry.doubts), Release);
        ticket
    }

    /// Changes an open call's state and doubts, and says whether the ticket named one.
    #[inline]
    pub fn update(&self, ticket: Ticket, state: CallState, doubts: Doubts) -> bool {
        let Some((word, _)) = self.open.get((ticket.0 & 0xff) as usize) else {
            let ended = u64::from(state == CallState::Done);
            let end = |count: u64| (count > 0).then(|| count - ended);
            return ticket.0 == NO_SLOT
                && self.unlisted.fetch_update(Release, Relaxed, end).is_ok();
        };
        let was = word.load(Relaxed);
        let is_open = was & 3 != 0 && (was ^ ticket.0 << 18) >> 18 == 0;
        if is_open {
            word.store(status(ticket, state, doubts), Release);
        }
        is_open
    }

    /// Says where the program made an open call.
    #[inline]
    pub fn locate(&self, ticket: Ticket, address: u64) {
        if let Some(place) = self.addresses.get((ticket.0 & 0xff) as usize)
            && ticket.0 != 0
        {
            place.store(address, Relaxed);
        }
    }

    /// Where a call that is blocked was made, or 0 if that was not said.
    pub fn blocked_at(&self) -> Option<u64> {
        if self.repeats.count.load(Relaxed) & 1 == 1 {
            return Some(self.repeats.address.load(Relaxed));
        }
        let is_blocked = |word: &AtomicU64| word.load(Relaxed) & 3 == CallState::Blocked as u64;
        let slot = self.open.iter().position(|slot| is_blocked(&slot.0))?;
        Some(self.addresses[slot].load(Relaxed))
    }

    /// Adds doubts for good.
    pub fn doubt(&self, doubts: Doubts) {
        self.doubts.fetch_or(doubts.0.into(), Release);
    }

    /// How many calls have been added.
    pub fn total(&self) -> u64 {
        self.version.load(Relaxed) / 2 + self.repeats.count.load(Relaxed) / 2
    }

    /// What has been recorded. If calls come too fast to be read, it has only their count.
    pub fn read(&self) -> Progress {
        for _ in 0..TRIES {
            let version = self.version.load(Acquire);
            if version & 1 == 0 {
                let progress = self.read_unchecked();
                if self.version.load(Acquire) == version {
                    return progress;
                }
            }
        }
        Progress {
            entered: self.entered.load(Acquire),
            calls: Vec::new(),
            doubts: Doubt::Incomplete.into(),
        }
    }

    fn read_unchecked(&self) -> Progress {
        let mut calls = Vec::new();
        for (word, stored) in &self.open {
            let status = word.load(Acquire);
            if status & 3 != 0 {
                calls.push(stored.read(status));
            }
        }
        let open = calls.len();
        let mut add_unless_open = |call: Call| {
            let identity = |call: &Call| (call.operation, call.number, call.peer);
            if calls[..open]
                .iter()
                .all(|it| identity(it) != identity(&call))
            {
                calls.push(call);
            }
        };
        let (last, repeats) = (self.entered.load(Acquire), self.repeats.count.load(Acquire));
        let entered = last + (repeats / 2).saturating_sub(self.folded.load(Acquire));
        for number in (1..=entered).rev().take(SIZES[0]) {
            let mut call = self.history[number.min(last) as usize % SIZES[0]].read(0);
            call.number = number;
            if number == entered && number > last && repeats & 1 == 1 {
                call.state = CallState::Blocked;
            }
            add_unless_open(call);
        }
        for (key, count) in &self.counts {
            if let key @ 2.. = key.load(Acquire) {
                add_unless_open(Call {
                    operation: [Operation::Receive, Operation::Send][key as usize & 1],
                    peer: unpack((key >> 1) - 1),
                    number: count.load(Acquire),
                    ..Call::default()
                });
            }
        }
        let mut doubts = Doubts(self.doubts.load(Acquire) as u16);
        if self.unlisted.load(Acquire) > 0 {
            doubts |= Doubt::Incomplete;
        }
        Progress {
            entered,
            calls,
            doubts,
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn send(peer: u32, state: CallState) -> Entry {
        Entry {
            operation: Operation::Send,
            peer: Some(peer),
            state,
            ..Entry::default()
        }
    }

    #[test]
    fn a_repeat_reads_as_the_call_itself_would() {
        let sum = |bytes, state| Entry {
            operation: Operation::AllReduce,
            bytes,
            state,
            ..Entry::default()
        };
        let (plain, short) = (Recorder::default(), Recorder::default());
        let agree = || assert_eq!((plain.read(), plain.total()), (short.read(), short.total()));
        for repeats in [1, 0, 3, 16, 40, 2] {
            plain.add(&sum(repeats + 1, CallState::Done));
            short.add(&sum(repeats + 1, CallState::Done));
            for _ in 0..repeats {
                let ticket = plain.add(&sum(repeats + 1, CallState::Blocked));
                short.repeats.enter(7);
                agree();
                assert_eq!(short.blocked_at(), Some(7));
                plain.update(ticket, CallState::Done, Doubts::NONE);
                short.repeats.leave();
            }
            agree();
        }
    }

    #[test]
    fn calls_that_do_not_fit_are_doubted() {
        let recorder = Recorder::default();
        let tickets = [(); 70].map(|()| recorder.add(&send(1, CallState::Pending)));
        assert_eq!(recorder.read().doubts, Doubt::Incomplete.into());
        assert!(
            tickets
                .iter()
                .all(|&it| recorder.update(it, CallState::Done, Doubts::NONE))
        );
        let Progress { calls, doubts, .. } = recorder.read();
        assert_eq!(
            (calls, doubts),
            (vec![send(1, CallState::Done).call(70)], Doubts::NONE)
        );

        (0..200).for_each(|peer| _ = recorder.add(&send(peer, CallState::Done)));
        assert_eq!(recorder.read().doubts, Doubt::Uncounted.into());
    }
}
