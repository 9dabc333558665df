//! The queue: its two ends, and every way in which a stream can end.

use std::thread;
use std::time::Duration;

use unhang::queue::{self, UNBOUNDED};
use unhang::{Error, Status};

use crate::support::*;

/// A ring, a counted list and a plain list.
const CAPACITIES: [usize; 5] = [1, 2, 16, 1 << 40, UNBOUNDED];

#[test]
fn many_producers_and_consumers_move_each_item_once() {
    scenario(|| {
        for capacity in CAPACITIES {
            let (producer, consumer) = queue::bounded(capacity).unwrap();
            let mut received: Vec<u64> = thread::scope(|scope| {
                for part in 0..3 {
                    let producer = producer.clone();
                    let mut items = part * 2000..(part + 1) * 2000;
                    scope.spawn(move || items.try_for_each(|n| producer.put(n)).unwrap());
                }
                drop(producer);
                let readers = [(); 3].map(|()| scope.spawn(|| all(consumer.clone())));
                readers
                    .into_iter()
                    .flat_map(|it| it.join().unwrap())
                    .collect()
            });
            received.sort_unstable();
            assert!(received.into_iter().eq(0..6000), "capacity {capacity}");
        }
    });
}

#[test]
fn a_capacity_too_large_for_a_ring_is_still_a_bound() {
    scenario(|| {
        let (producer, consumer) = queue::bounded(20_000).unwrap();
        let accepted = (0u64..).take_while(|&n| producer.put_timeout(n, NOW).is_ok());
        assert_eq!(accepted.count(), 20_000);
        thread::scope(|scope| {
            scope.spawn(|| producer.put(7).unwrap());
            until(|| consumer.stats().unwrap().producer_wait > Duration::from_millis(1));
            assert_eq!(consumer.get().unwrap(), 0);
        });
        assert_eq!(consumer.len(), 20_000);
    });
}

#[test]
fn a_failure_comes_after_the_items_and_stays() {
    scenario(|| {
        let (producer, consumer) = queue::bounded(1).unwrap();
        producer.put(1).unwrap();
        producer.fail(Error::failed_with("shard 7", 7u8)).unwrap();
        producer.fail(Error::failed("a later one")).unwrap();
        assert_eq!(consumer.get().unwrap(), 1);
        assert_eq!(error(consumer.get()).detail(), Some(&7u8));
        consumer.cancel().unwrap();
        assert_eq!(error(consumer.get()).message(), "shard 7");
    });
}

#[test]
fn a_producer_that_panics_fails_the_queue() {
    scenario(|| {
        let (producer, consumer) = queue::bounded(4).unwrap();
        let reader = thread::spawn(move || {
            producer.put(1).unwrap();
            panic!("cut off");
        });
        assert_eq!(consumer.get().unwrap(), 1);
        assert_eq!(status(consumer.get()), Status::Failed);
        assert!(reader.join().is_err());
        assert_eq!(
            consumer.count(),
            1,
            "an iterator gives the error, and stops"
        );
    });
}

#[test]
fn cancel_wakes_every_waiter_on_both_ends() {
    scenario(|| {
        let (full, _reader) = queue::bounded(1).unwrap();
        let (_writer, empty) = queue::bounded::<u8>(1).unwrap();
        full.put(0).unwrap();
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(status(full.put(1)), Status::Cancelled));
                scope.spawn(|| assert_eq!(status(empty.get()), Status::Cancelled));
            }
            until(|| full.stats().unwrap().producer_wait > BRIEFLY);
            until(|| empty.stats().unwrap().consumer_wait > BRIEFLY);
            full.cancel().unwrap();
            empty.cancel().unwrap();
        });
    });
}

#[test]
fn a_close_that_races_with_puts_loses_no_accepted_item() {
    scenario(|| {
        for round in 0..300 {
            let (producer, consumer) = queue::bounded(CAPACITIES[round % 5]).unwrap();
            thread::scope(|scope| {
                let put_all = || (0..).take_while(|&n| producer.put(n).is_ok()).count();
                let writers = [(); 2].map(|()| scope.spawn(put_all));
                consumer.get().unwrap();
                producer.close().unwrap();
                let received = 1 + all(consumer).len();
                assert_eq!(
                    received,
                    writers.map(|it| it.join().unwrap()).iter().sum::<usize>()
                );
            });
        }
    });
}

#[test]
fn the_last_consumer_releases_items_while_a_producer_lives() {
    scenario(|| {
        for round in 0..300 {
            let ledger = Ledger::default();
            let (producer, consumer) = queue::bounded(CAPACITIES[round % 5]).unwrap();
            thread::scope(|scope| {
                let writer =
                    scope.spawn(|| status(ledger.endless().try_for_each(|it| producer.put(it))));
                consumer.get().unwrap();
                drop(consumer);
                assert_eq!(writer.join().unwrap(), Status::Cancelled);
            });
            assert_eq!(ledger.alive(), 0);
        }
    });
}

#[test]
fn a_timeout_gives_the_item_back_and_no_capacity_is_refused() {
    scenario(|| {
        let (producer, consumer) = queue::bounded(1).unwrap();
        assert_eq!(status(consumer.get_timeout(BRIEFLY)), Status::Timeout);
        producer.put("first").unwrap();
        let refused = producer.put_timeout("second", BRIEFLY).unwrap_err();
        assert_eq!(
            (refused.item, refused.error.status()),
            ("second", Status::Timeout)
        );
        assert_eq!(status(queue::bounded::<u8>(0)), Status::Invalid);
    });
}

#[test]
fn a_resizable_queue_keeps_its_bound_among_many_producers() {
    scenario(|| {
        let options = queue::Options::new().capacity(1).resizable(true);
        let (producer, consumer) = options.open().unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                let producer = producer.clone();
                scope.spawn(move || (0..2000).try_for_each(|n| producer.put(n)).unwrap());
            }
            let mut sum = 0;
            for taken in 0..6000 {
                producer.set_capacity(1 + taken / 100 % 3).unwrap();
                assert!(consumer.len() <= 3);
                sum += consumer.get().unwrap();
            }
            assert_eq!(sum, 3 * (0..2000).sum::<u64>());
        });
        let fixed = queue::bounded::<u8>(1).unwrap().0;
        for refused in [producer.set_capacity(0), fixed.set_capacity(2)] {
            assert_eq!(refused.unwrap_err().status(), Status::Invalid);
        }
    });
}
