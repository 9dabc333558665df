//! Maps: order, bounds, failures, and sharing a pool without deadlock.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use unhang::pool::{self, Map, MapOptions, Pool};
use unhang::prefetch::Source;
use unhang::registry::{self, State, ThreadHooks};
use unhang::{Error, Result, Status, queue};

use crate::pool::occupy;
use crate::support::*;

/// Runs a test with the workers taking turns at the source, and with a thread for it.
fn each_way(test: impl Fn(MapOptions) + Send + 'static) {
    scenario(move || {
        [false, true]
            .into_iter()
            .for_each(|own| test(MapOptions::new().source_thread(own)))
    });
}

#[test]
fn all_workers_take_part() {
    each_way(|options| {
        let (pool, together) = (Pool::new(4).unwrap(), Barrier::new(4));
        let map = options.start(&pool, Source::new(0..40), move |n| {
            Ok((together.wait(), n).1)
        });
        assert!(all(map.unwrap()).into_iter().eq(0..40));
    });
}

#[test]
fn an_unordered_map_lets_results_pass_a_slow_one() {
    each_way(|options| {
        let (pool, slow) = (Pool::new(2).unwrap(), Latch::default());
        let own = slow.clone();
        let apply = move |n| Ok(((n == 0).then(|| own.wait()), n).1);
        let mut map = options
            .unordered(true)
            .start(&pool, Source::new(0..50), apply)
            .unwrap();
        assert!(all(map.by_ref().take(49)).into_iter().eq(1..50));
        slow.open();
        assert_eq!(all(map), [0]);
    });
}

#[test]
fn a_full_map_reads_no_further_and_holds_no_worker() {
    each_way(|options| {
        let (pool, ledger) = (Pool::new(1).unwrap(), Ledger::default());
        let map = options
            .in_flight(5)
            .start(&pool, Source::new(ledger.endless()), Ok)
            .unwrap();
        until(|| map.stats().unwrap().queued == 5 && map.stats().unwrap().producer_wait > BRIEFLY);
        pool.submit(|| Ok(())).unwrap().join().unwrap();
        assert_eq!(ledger.alive(), 5);
        drop(map);
        assert_eq!(ledger.alive(), 0);
    });
}

#[test]
fn a_map_that_never_fills_gives_way_to_jobs() {
    scenario(|| {
        let pool = Pool::new(1).unwrap();
        let options = MapOptions::new().in_flight(queue::UNBOUNDED);
        let map = options
            .start(&pool, Source::new(std::iter::repeat(())), Ok)
            .unwrap();
        map.get().unwrap();
        pool.submit(|| Ok(())).unwrap().join().unwrap();
    });
}

#[test]
fn a_blocked_source_holds_back_no_result() {
    each_way(|options| {
        for workers in [1, 3] {
            let pool = Pool::new(workers).unwrap();
            let (producer, consumer) = queue::bounded(1).unwrap();
            let map = options.clone().start(&pool, consumer.into(), Ok).unwrap();
            for n in 0..200 {
                producer.put(n).unwrap();
                assert_eq!(map.get().unwrap(), n);
            }
        }
    });
}

#[test]
fn workers_that_are_stuck_on_every_core_hold_back_no_result() {
    each_way(|options| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let (pool, later) = (Pool::new(cores).unwrap(), Latch::default());
        let own = later.clone();
        let apply = move |n| {
            match n {
                0 => std::thread::sleep(Duration::from_micros(300)),
                _ => own.wait(),
            }
            Ok(n)
        };
        let options = options.in_flight(1000 * cores);
        let map = options.start(&pool, Source::new(0..2 * cores), apply);
        let map = map.unwrap();
        assert_eq!(map.get().unwrap(), 0);
        later.open();
        assert!(all(map).into_iter().eq(1..2 * cores));
    });
}

#[test]
fn a_failure_keeps_its_place_and_closes_the_source() {
    each_way(|options| {
        let (pool, later, closed) = (Pool::new(3).unwrap(), Latch::default(), Latch::default());
        let apply = move |n| match n {
            1 => Ok((later.wait(), n).1),
            2 => Err((later.open(), Error::failed("item 2")).1),
            3 => Err(Error::failed("item 3")),
            _ => Ok(n),
        };
        let mut map = options
            .start(&pool, Source::new(0..).on_close(closed.opener()), apply)
            .unwrap();
        map.wait(PATIENTLY).unwrap();
        assert!(closed.is_open());
        assert_eq!(all(map.by_ref().take(2)), [0, 1]);
        assert_eq!(error(map.get()).message(), "item 2");
        map.cancel().unwrap();
        assert_eq!(error(map.get()).message(), "item 2");
    });
}

#[test]
fn it_keeps_a_dropped_pool_and_takes_it_along() {
    each_way(|options| {
        let pool = Pool::new(2).unwrap();
        let mut map = options.start(&pool, Source::new(0..), Ok).unwrap();
        drop(pool);
        assert!(all(map.by_ref().take(100)).into_iter().eq(0..100));
        drop(map);
        assert_eq!(registry::census(), []);
    });
}

#[test]
fn it_stops_though_every_worker_is_busy() {
    each_way(|options| {
        let (pool, closed) = (Pool::new(1).unwrap(), Latch::default());
        let (trap, _) = occupy(&pool);
        let source = Source::new(0..).on_close(closed.opener());
        let map = options
            .stop_timeout(Duration::MAX)
            .start(&pool, source, Ok)
            .unwrap();
        assert_eq!(status(map.get_timeout(BRIEFLY)), Status::Timeout);
        drop(map);
        assert!(closed.is_open());
        trap.exit.open();
    });
}

#[test]
fn a_close_that_blocks_holds_neither_a_wait_nor_a_drop() {
    each_way(|options| {
        let (pool, closing) = (Pool::new(1).unwrap(), Trap::default());
        let ((busy, _), own) = (occupy(&pool), closing.clone());
        let source = Source::new(0..).on_close(move || own.enter());
        let map = options.stop_timeout(BRIEFLY).start(&pool, source, Ok);
        let map = map.unwrap();
        map.cancel().unwrap();
        assert_eq!(status(map.wait(BRIEFLY)), Status::Timeout);
        closing.entered.wait();
        drop(map);
        closing.exit.open();
        busy.exit.open();
    });
}

#[test]
fn its_pool_gives_up_on_a_blocked_source_however_the_wait_is_sliced() {
    each_way(|options| {
        let pool = pool::Options::new().workers(2).stop_timeout(4 * BRIEFLY);
        let (pool, trap) = (pool.start().unwrap(), Trap::default());
        let own = trap.clone();
        let source = Source::new((0..).inspect(move |_| own.enter()));
        let map = options.start(&pool, source, Ok).unwrap();
        trap.entered.wait();
        map.cancel().unwrap();
        pool.close().unwrap();
        until(|| pool.wait(BRIEFLY).is_ok());
        assert_eq!(map.stats().unwrap().state, State::Stuck);
        trap.exit.open();
    });
}

#[test]
fn maps_nest_and_chain_on_one_pool() {
    each_way(|options| {
        for workers in [1, 2, 3] {
            let pool = Arc::new(Pool::new(workers).unwrap());
            let (own, inner) = (pool.clone(), options.clone());
            let sum_below = move |n| inner.clone().start(&own, Source::new(0..n), Ok)?.sum();
            let sums: Map<u64> = options
                .clone()
                .start(&pool, Source::new(0..30), sum_below)
                .unwrap();
            let doubled = options
                .clone()
                .start(&pool, Source::fallible(sums), |sum| Ok(2 * sum));
            assert!(
                all(doubled.unwrap())
                    .into_iter()
                    .eq((0..30).map(|n| n * n - n))
            );
        }
    });
}

#[test]
fn its_own_function_may_drop_it() {
    each_way(|options| {
        let (pool, closed) = (Pool::new(1).unwrap(), Latch::default());
        let (send, receive) = queue::bounded::<Map<()>>(1).unwrap();
        let source = Source::new(0..).on_close(closed.opener());
        let apply = move |_| receive.get()?.wait(Duration::MAX);
        send.put(
            options
                .stop_timeout(Duration::MAX)
                .start(&pool, source, apply)
                .unwrap(),
        )
        .unwrap();
        closed.wait();
    });
}

#[test]
fn a_stuck_worker_is_named_and_cleans_up_when_it_returns() {
    each_way(|options| {
        let pool = pool::Options::new()
            .workers(1)
            .name("decode")
            .start()
            .unwrap();
        let (trap, ledger) = (Trap::default(), Ledger::default());
        let own = trap.clone();
        let apply = move |item| Ok((own.enter(), item).1);
        let map = options
            .stop_timeout(NOW)
            .start(&pool, Source::new(ledger.endless()), apply)
            .unwrap();
        trap.entered.wait();
        map.cancel().unwrap();
        assert!(error(map.wait(BRIEFLY)).message().contains("\"decode-0\""));
        assert_eq!(map.stats().unwrap().state, State::Stuck);
        drop(map);
        trap.exit.open();
        registry::wait_for_threads(PATIENTLY).unwrap();
        assert_eq!(ledger.alive(), 0);
        until(|| pool.stats().unwrap().state == State::Running);
    });
}

/// A lock like Python's: user code runs only under it, and threads let go of it only to wait.
#[derive(Clone, Default)]
struct InterpreterLock(Arc<AtomicBool>);

thread_local!(static HOLDS_IT: Cell<bool> = const { Cell::new(false) });

impl ThreadHooks for InterpreterLock {
    fn start(&self, _: usize) -> Result<()> {
        self.after_wait();
        Ok(())
    }
    fn stop(&self, _: usize) {
        self.before_wait();
    }
    fn before_wait(&self) {
        // A panic in a hook would be contained, and the test would pass.
        if !HOLDS_IT.replace(false) {
            std::process::abort();
        }
        self.0.store(false, SeqCst);
    }
    fn after_wait(&self) {
        while self.0.swap(true, SeqCst) {
            std::thread::yield_now();
        }
        HOLDS_IT.set(true);
    }
    fn shares_a_lock(&self) -> bool {
        true
    }
}

#[test]
fn threads_that_share_a_lock_hold_it_for_user_code_and_never_while_waiting() {
    scenario(|| {
        let lock = InterpreterLock::default();
        let pool = pool::Options::new()
            .workers(3)
            .hooks(lock.clone())
            .start()
            .unwrap();
        for options in [
            MapOptions::new(),
            MapOptions::new().source_hooks(lock.clone()),
        ] {
            let source = Source::new((0..3000).map(|_| HOLDS_IT.get()));
            let map = options
                .start(&pool, source, |held| Ok(held && HOLDS_IT.get()))
                .unwrap();
            lock.after_wait();
            for _ in 0..3000 {
                let held = map.get_timeout(NOW).or_else(|_| {
                    lock.before_wait();
                    map.get().inspect(|_| lock.after_wait())
                });
                assert!(held.unwrap());
            }
            lock.before_wait();
        }
    });
}
