//! The census, and stopping everything at once.

use std::time::Instant;

use unhang::pool::{self, Pool};
use unhang::prefetch::{self, Prefetch, Source};
use unhang::registry::{self, Kind, State};
use unhang::{Error, Status, queue};

use crate::support::*;

#[test]
fn the_census_lists_objects_and_their_threads_oldest_first() {
    scenario(|| {
        let (producer, consumer) = queue::Options::new().name("a\"b\n").open().unwrap();
        (0..3).for_each(|n| producer.put(n).unwrap());
        consumer.get().unwrap();
        let _pool = Pool::new(1).unwrap();
        let census = registry::census();
        let listed: Vec<_> = census
            .iter()
            .map(|it| (it.kind, &*it.name, it.threads))
            .collect();
        assert_eq!(
            listed,
            [
                (Kind::Queue, "a\"b\n", 0),
                (Kind::Pool, "pool", 1),
                (Kind::Thread, "pool-0", 1)
            ]
        );
        let json: serde_json::Value = registry::to_json(&census).parse().unwrap();
        assert_eq!(json[0]["name"], "a\"b\n");
        assert_eq!(
            ["capacity", "produced", "consumed", "queued"].map(|key| &json[0][key]),
            [16, 3, 1, 2]
        );
    });
}

#[test]
fn a_failure_cancels_read_ahead_and_spares_what_may_carry_a_checkpoint() {
    scenario(|| {
        let (ledger, pool) = (Ledger::default(), Pool::new(1).unwrap());
        let (plain, _plain) = queue::bounded(1).unwrap();
        let (asked, _asked) = queue::Options::new()
            .cancel_on_failure(true)
            .open()
            .unwrap();
        let asked_pool = pool::Options::new()
            .cancel_on_failure(true)
            .start()
            .unwrap();
        let (batches, map) = (Prefetch::new(0..).unwrap(), pool.map(0.., Ok).unwrap());
        asked.put(ledger.item(0)).unwrap();

        registry::cancel_read_ahead(&Error::failed("rank 3 failed"));

        assert_eq!(ledger.alive(), 1, "a cancel releases nothing");
        let (put, submit) = (asked.put(ledger.item(1)), asked_pool.submit(|| Ok(())));
        for refusal in [
            error(batches.get()),
            error(map.get()),
            error(put),
            error(submit),
        ] {
            assert_eq!(
                (refusal.status(), refusal.message()),
                (Status::Cancelled, "rank 3 failed")
            );
        }
        plain.put(()).unwrap();
        assert_eq!(all(pool.map(0..2, Ok).unwrap()), [0, 1]);
    });
}

#[test]
fn stuck_threads_share_one_deadline_and_leave_the_census_by_themselves() {
    scenario(|| {
        let traps = [(); 8].map(|()| Trap::default());
        let limit = BRIEFLY * 20;
        let stuck = traps.clone().map(|trap| {
            let source = Source::new((0..).inspect(move |_| trap.enter()));
            prefetch::Options::new()
                .name("reader")
                .stop_timeout(limit)
                .start(source)
                .unwrap()
        });
        traps.iter().for_each(|trap| trap.entered.wait());
        registry::cancel_all();
        let start = Instant::now();
        drop(stuck);
        assert!((limit..limit * 8).contains(&start.elapsed()));
        assert!(
            error(registry::wait_for_threads(NOW))
                .message()
                .contains("\"reader\"")
        );
        let states: Vec<_> = registry::census().iter().map(|it| it.state).collect();
        assert_eq!(states, [State::Stuck; 16]);
        traps.iter().for_each(|trap| trap.exit.open());
        until(|| registry::census().is_empty());
    });
}

struct EntersOnDrop(Trap);

impl Drop for EntersOnDrop {
    fn drop(&mut self) {
        self.0.enter();
    }
}

thread_local!(static LAST_WORDS: std::cell::OnceCell<EntersOnDrop> = Default::default());

#[test]
fn a_thread_is_not_gone_until_its_thread_locals_are_and_they_cannot_hang_a_wait() {
    scenario(|| {
        let trap = Trap::default();
        let own = trap.clone();
        let keep = move || LAST_WORDS.with(|cell| _ = cell.get_or_init(|| EntersOnDrop(own)));
        let batches = Prefetch::new(std::iter::once_with(keep)).unwrap();
        trap.entered.wait();
        assert_eq!(status(batches.wait(BRIEFLY)), Status::Timeout);
        trap.exit.open();
        batches.wait(PATIENTLY).unwrap();
    });
}

thread_local!(static OWN_HANDLE: std::cell::OnceCell<(Prefetch<()>, EntersOnDrop)> = Default::default());

#[test]
fn a_thread_local_may_drop_its_own_threads_owner() {
    scenario(|| {
        let (trap, (send, receive)) = (Trap::default(), std::sync::mpsc::channel());
        let keep = move || OWN_HANDLE.with(|cell| drop(cell.set(receive.recv().unwrap())));
        let options = prefetch::Options::new().stop_timeout(std::time::Duration::MAX);
        let batches = options
            .start(Source::new(std::iter::once_with(keep)))
            .unwrap();
        assert!(send.send((batches, EntersOnDrop(trap.clone()))).is_ok());
        trap.entered.wait();
        trap.exit.open();
    });
}
