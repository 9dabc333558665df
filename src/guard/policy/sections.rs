//! The protected sections that are open. No question about them looks at them all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

/// What a section needs of the other ranks, and so which failures it can outlast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    Nothing,
    /// Their background threads, which an error leaves running.
    Processes,
    Trainers,
}

#[derive(Clone, Copy, Debug)]
pub struct OpenSection {
    /// It holds the exit until this long after the failure.
    pub limit: Duration,
    pub needs: Needs,
    /// The thread that it ends with, unless it goes on in the background.
    pub thread: Option<i64>,
}

#[derive(Default)]
pub struct Sections {
    by_id: BTreeMap<u64, OpenSection>,
    by_needs: BTreeSet<(Needs, Duration, u64)>,
    by_thread: BTreeSet<(Option<i64>, Needs, Duration, u64)>,
}

impl Sections {
    pub fn open(&mut self, id: u64, section: OpenSection) {
        let OpenSection {
            limit,
            needs,
            thread,
        } = section;
        self.by_id.insert(id, section);
        self.by_needs.insert((needs, limit, id));
        self.by_thread.insert((thread, needs, limit, id));
    }

    pub fn close(&mut self, id: u64) {
        if let Some(OpenSection {
            limit,
            needs,
            thread,
        }) = self.by_id.remove(&id)
        {
            self.by_needs.remove(&(needs, limit, id));
            self.by_thread.remove(&(thread, needs, limit, id));
        }
    }

    pub fn close_those_of(&mut self, thread: i64) {
        let first = (Some(thread), Needs::Nothing, Duration::ZERO, 0);
        while let Some(&(owner, .., id)) = self.by_thread.range(first..).next()
            && owner == Some(thread)
        {
            self.close(id);
        }
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    /// The longest limit among those that need at most this much.
    pub fn longest(&self, at_most: Needs) -> Option<Duration> {
        let kinds = [Needs::Nothing, Needs::Processes, Needs::Trainers].into_iter();
        let longest_of = |needs| {
            let all = (needs, Duration::ZERO, 0)..=(needs, Duration::MAX, u64::MAX);
            self.by_needs
                .range(all)
                .next_back()
                .map(|&(_, limit, _)| limit)
        };
        kinds
            .filter(|&needs| needs <= at_most)
            .filter_map(longest_of)
            .max()
    }

    /// The longest limit among this thread's that need no other rank.
    pub fn longest_on(&self, thread: i64) -> Option<Duration> {
        let key = |limit, id| (Some(thread), Needs::Nothing, limit, id);
        let mut all = self
            .by_thread
            .range(key(Duration::ZERO, 0)..=key(Duration::MAX, u64::MAX));
        all.next_back().map(|&(_, _, limit, _)| limit)
    }

    /// The longest limit among those that need no other rank, leaving out this thread's.
    pub fn longest_beside(&self, thread: Option<i64>) -> Option<Duration> {
        let all = self
            .by_needs
            .range(..=(Needs::Nothing, Duration::MAX, u64::MAX));
        all.rev()
            .find(|(.., id)| thread.is_none() || self.by_id[id].thread != thread)
            .map(|&(_, limit, _)| limit)
    }

    /// Whether one with such an id is open that is not this thread's.
    pub fn has_others_than(&self, thread: i64, ids: Range<u64>) -> bool {
        let mut open = self.by_id.range(ids);
        open.any(|(_, section)| section.thread != Some(thread))
    }
}
