//! Reads this rank's record of its calls to the engine. It never waits, though the probe may.
//!
//! A probe that is late is done without, and at most one is ever outstanding.

use std::sync::Arc;
use std::time::Duration;

use crate::Deadline;
use crate::calls::{self, Doubt, Part, Record};
use crate::diagnose::Item;
use crate::os::monitor::Monitor;

const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Slot {
    record: Option<Record>,
    is_abandoned: bool,
    is_over: bool,
}

/// A request for the probe's part of the record, to be met on a thread that may block.
pub struct Wanted(Arc<Monitor<Slot>>, fn());

impl Wanted {
    /// Calls `probe`, unless the answer has gone without it.
    pub fn fill(self, probe: impl FnOnce() -> Record) {
        if !self.0.lock().is_abandoned {
            let record = probe();
            self.0.lock().record = Some(record);
        }
    }
}

impl Drop for Wanted {
    fn drop(&mut self) {
        self.0.lock().is_over = true;
        self.1();
    }
}

/// All who ask during one probe share the next, so no record is older than its question.
pub struct Recording<A> {
    pub askers: Vec<A>,
    served: Vec<A>,
    slot: Option<Arc<Monitor<Slot>>>,
    end: Deadline,
}

impl<A> Recording<A> {
    pub fn new() -> Self {
        Self {
            askers: Vec::new(),
            served: Vec::new(),
            slot: None,
            end: Deadline::Now,
        }
    }

    /// Gives the askers whose answer is ready, and that answer.
    pub fn advance(
        &mut self,
        rank: u32,
        wake: fn(),
        probe: impl Fn(Wanted),
    ) -> (Vec<A>, Vec<Item>) {
        if self.served.is_empty() && !self.askers.is_empty() {
            self.served = std::mem::take(&mut self.askers);
            if self.is_probing() {
                return (std::mem::take(&mut self.served), items(rank, None));
            }
            self.end = Deadline::after(PATIENCE);
            probe(Wanted(Arc::clone(self.slot.insert(Arc::default())), wake));
        }
        if !self.due().has_passed() || self.served.is_empty() {
            return (Vec::new(), Vec::new());
        }
        let probed = self.slot.as_ref().and_then(|slot| {
            let mut slot = slot.lock();
            slot.is_abandoned = true;
            slot.record.take()
        });
        (std::mem::take(&mut self.served), items(rank, probed))
    }

    fn is_probing(&self) -> bool {
        self.slot.as_ref().is_some_and(|slot| !slot.lock().is_over)
    }

    /// When to call `advance` at the latest.
    pub fn due(&self) -> Deadline {
        match self.served.is_empty() {
            true if self.askers.is_empty() => Deadline::Never,
            false if self.is_probing() => self.end,
            _ => Deadline::Now,
        }
    }
}

fn items(rank: u32, probed: Option<Record>) -> Vec<Item> {
    let mut record = calls::recorded();
    let doubt = match &probed {
        None => Some(Doubt::Incomplete),
        // Two engines may each have a thread of their own, and neither record would show it.
        Some(probed) => (!probed.is_empty() && !record.is_empty()).then_some(Doubt::OtherThread),
    };
    record.extend(probed.into_iter().flatten());
    if let Some(doubt) = doubt {
        (record.iter_mut()).for_each(|it| it.progress.doubts |= doubt);
    }
    let parts = Part::of(rank, record).into_iter().map(Item::Call);
    let host = Item::Host(crate::os::process::host_name());
    parts.chain([host]).collect()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn a_stuck_probe_is_done_without_and_its_late_record_is_never_given() {
        let (mut recording, probes) = (Recording::new(), RefCell::new(Vec::new()));
        let turn = |recording: &mut Recording<u8>, asker: Option<u8>| {
            recording.askers.extend(asker);
            (recording.advance(0, || (), |it| probes.borrow_mut().push(it))).0
        };
        assert_eq!(turn(&mut recording, Some(1)), [0; 0]);
        recording.end = Deadline::Now;
        assert_eq!(turn(&mut recording, None), [1]);
        assert_eq!(turn(&mut recording, Some(2)), [2]);
        assert_eq!(probes.borrow().len(), 1);
        probes.take().remove(0).fill(|| panic!("nobody wants it"));

        assert_eq!(turn(&mut recording, Some(3)), [0; 0]);
        probes.take().remove(0).fill(Vec::new);
        assert_eq!(turn(&mut recording, Some(4)), [3]);
        assert_eq!(turn(&mut recording, None), [0; 0]);
        assert_eq!(probes.borrow().len(), 1);
    }
}
