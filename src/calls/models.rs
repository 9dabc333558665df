//! A loom model of the recorder: every interleaving of its threads, on the real code.

use loom::sync::Arc;
use loom::thread;

use super::{CallState, Doubt, Entry, Operation, Recorder};

/// A second send takes the slot of the first, while it is being read.
#[test]
fn loom_recorder_shows_no_half_call() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(|| {
        let entry = |bytes| Entry {
            operation: Operation::Send,
            bytes,
            state: CallState::Blocked,
            ..Entry::default()
        };
        let recorder = Arc::new(Recorder::default());
        let first = recorder.add(&entry(1));
        let shared = Arc::clone(&recorder);
        let reader = thread::spawn(move || shared.read());
        assert!(recorder.update(first, CallState::Done, Default::default()));
        recorder.add(&entry(2));
        let seen = reader.join().unwrap();
        let is_whole =
            matches!(&seen.calls[..], [it] if it.bytes.is_none_or(|its| its == it.number));
        assert!(is_whole || seen.doubts.has(Doubt::Incomplete), "{seen:?}");
    });
}

/// A repeat is folded in, and the next collective is repeated, while the record is being read.
#[test]
fn loom_recorder_gives_a_repeat_its_own_call() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(|| {
        let entry = |bytes| Entry {
            operation: Operation::AllReduce,
            bytes,
            ..Entry::default()
        };
        let recorder = Arc::new(Recorder::default());
        recorder.add(&entry(1));
        let shared = Arc::clone(&recorder);
        let reader = thread::spawn(move || shared.read());
        recorder.repeats.enter(0);
        recorder.repeats.leave();
        recorder.add(&entry(2));
        recorder.repeats.enter(0);
        let seen = reader.join().unwrap();
        let is_right = matches!(&seen.calls[..], [it] if it.bytes == Some(it.number.div_ceil(2)));
        assert!(is_right || seen.doubts.has(Doubt::Incomplete), "{seen:?}");
    });
}
