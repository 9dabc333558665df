//! The prefetcher: how far it reads, what it counts, and how it stops.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use unhang::prefetch::{Options, Prefetch, Source};
use unhang::registry::{self, State, ThreadHooks};
use unhang::{Error, Result, Status, queue};

use crate::support::*;

#[test]
fn it_holds_depth_items_and_one_more_and_a_drop_releases_them() {
    scenario(|| {
        for depth in [1, 2, 16] {
            let (ledger, closed) = (Ledger::default(), Latch::default());
            let source = Source::new(ledger.endless()).on_close(closed.opener());
            let batches = Options::new().depth(depth).start(source).unwrap();
            assert_eq!(batches.get().unwrap().0, 0);
            until(|| ledger.alive() > depth as isize);
            assert_eq!(status(batches.wait(BRIEFLY)), Status::Timeout);
            assert_eq!(ledger.alive(), depth as isize + 1);
            assert_eq!(batches.stats().unwrap().state, State::Running);
            drop(batches);
            assert!(closed.is_open());
            assert_eq!((ledger.alive(), registry::census()), (0, vec![]));
        }
    });
}

#[test]
fn it_reads_across_epochs_and_counts_only_what_is_consumed() {
    scenario(|| {
        let lengths = [2, 0, 3];
        let source = Source::epochs(move |epoch| lengths.get(epoch as usize).map(|&n| 0..n));
        let mut batches = Options::new().start(source).unwrap();
        batches.wait(PATIENTLY).unwrap();
        let place = |batches: &Prefetch<i32>| {
            let position = batches.position().unwrap();
            (
                position.epoch,
                position.consumed_in_epoch,
                position.consumed,
            )
        };
        let stats = batches.stats().unwrap();
        assert_eq!(
            (stats.produced, stats.queued, place(&batches)),
            (5, 5, (0, 0, 0))
        );
        assert_eq!(all(batches.by_ref()), [0, 1]);
        assert_eq!(all(batches.by_ref()), [0; 0]);
        assert_eq!((batches.get().unwrap(), place(&batches)), (0, (2, 1, 3)));
        assert_eq!(all(batches.by_ref()), [1, 2]);
        assert_eq!(
            (status(batches.get()), place(&batches)),
            (Status::Closed, (3, 0, 5))
        );
    });
}

#[test]
fn no_error_of_the_source_looks_like_the_end() {
    scenario(|| {
        let endings: [fn() -> Error; 3] = [
            || Error::failed("lost"),
            || Error::new(Status::Closed, "lost"),
            || panic!("lost"),
        ];
        for ending in endings {
            let items = (0..).map(move |n| if n < 3 { Ok(n) } else { Err(ending()) });
            let mut batches = Options::new()
                .depth(1)
                .start(Source::fallible(items))
                .unwrap();
            assert_eq!(all(batches.by_ref().take(3)), [0, 1, 2]);
            for failure in [error(batches.get()), error(batches.get())] {
                assert_eq!(failure.status(), Status::Failed);
                assert!(failure.message().ends_with("lost"));
            }
        }
    });
}

#[test]
fn a_failure_does_not_wait_for_a_close_that_hangs() {
    scenario(|| {
        let trap = Trap::default();
        let own = trap.clone();
        let source =
            Source::<u8>::from_fn(|| Err(Error::failed("lost"))).on_close(move || own.enter());
        let batches = Options::new().start(source).unwrap();
        assert_eq!(error(batches.get()).message(), "lost");
        trap.exit.open();
    });
}

#[test]
fn an_interrupt_frees_a_blocked_source_which_knows_that_it_is_cancelled() {
    scenario(|| {
        let (trap, knew) = (Trap::default(), Latch::default());
        let (own, tell) = (trap.clone(), knew.clone());
        let source = Source::from_fn(move || {
            assert!(!registry::cancelled());
            own.enter();
            registry::cancelled().then(|| tell.open());
            Ok(Some(0))
        });
        let batches = Options::new()
            .start(source.on_interrupt(trap.exit.opener()))
            .unwrap();
        trap.entered.wait();
        batches.cancel().unwrap();
        batches.wait(PATIENTLY).unwrap();
        assert!(knew.is_open());
        assert_eq!(status(batches.get()), Status::Cancelled);
    });
}

#[test]
fn a_close_waits_for_an_interrupt_that_is_under_way() {
    scenario(|| {
        let (trap, reading, closed) = (Trap::default(), Latch::default(), Latch::default());
        let (own, interrupted, started) = (trap.clone(), trap.entered.clone(), reading.clone());
        let source = Source::new((0..).inspect(move |_| {
            started.open();
            interrupted.wait();
        }));
        let source = source.on_interrupt(move || own.enter());
        let batches = Options::new()
            .start(source.on_close(closed.opener()))
            .unwrap();
        reading.wait();
        std::thread::scope(|scope| {
            scope.spawn(|| batches.cancel());
            trap.entered.wait();
            assert_eq!(status(batches.wait(BRIEFLY)), Status::Timeout);
            assert!(!closed.is_open());
            trap.exit.open();
        });
        closed.wait();
    });
}

#[test]
fn dropping_it_cancels_the_queue_that_it_reads() {
    scenario(|| {
        let (producer, consumer) = queue::bounded(1).unwrap();
        let batches = Options::new()
            .stop_timeout(PATIENTLY)
            .start(consumer.into())
            .unwrap();
        producer.put(1).unwrap();
        assert_eq!(batches.get().unwrap(), 1);
        drop(batches);
        assert_eq!(status(producer.put(2)), Status::Cancelled);
    });
}

#[test]
fn its_own_source_may_drop_it() {
    scenario(|| {
        let (send, receive) = std::sync::mpsc::channel::<Prefetch<u8>>();
        let closed = Latch::default();
        let source = Source::from_fn(move || {
            receive.recv().unwrap().wait(Duration::MAX)?;
            Ok(Some(0))
        });
        let options = Options::new().stop_timeout(Duration::MAX);
        send.send(options.start(source.on_close(closed.opener())).unwrap())
            .unwrap();
        closed.wait();
    });
}

#[derive(Clone, Default)]
struct Diary(Arc<Mutex<String>>);

impl Diary {
    fn note(&self, letter: char) {
        self.0.lock().unwrap().push(letter);
    }
}

impl ThreadHooks for Diary {
    fn start(&self, _: usize) -> Result<()> {
        self.note('[');
        Ok(())
    }
    fn stop(&self, _: usize) {
        self.note(']');
    }
    fn before_wait(&self) {
        self.note('(');
    }
    fn after_wait(&self) {
        self.note(')');
    }
}

#[test]
fn the_wait_hooks_run_only_round_waits() {
    scenario(|| {
        let diary = Diary::default();
        let (reads, closes) = (diary.clone(), diary.clone());
        let source = Source::new((0..).inspect(move |_| reads.note('r')));
        let options = Options::new().depth(3).hooks(diary.clone());
        let batches = options
            .start(source.on_close(move || closes.note('c')))
            .unwrap();
        until(|| diary.0.lock().unwrap().ends_with('('));
        drop(batches);
        assert_eq!(*diary.0.lock().unwrap(), "[rrrr()c]");
    });
}
