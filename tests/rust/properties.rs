//! Random operations against simple models. `TEST_SEEDS=FIRST..END` picks other seeds, and a
//! failure prints its own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use unhang::pool::{Job, MapOptions, Pool};
use unhang::prefetch::Source;
use unhang::queue::{self, UNBOUNDED};
use unhang::{Error, Status};

use crate::pool::occupy;
use crate::support::*;

fn for_each_seed(count: u64, check: fn(&mut Rng)) {
    let seeds = std::env::var("TEST_SEEDS").unwrap_or(format!("0..{count}"));
    let (first, end) = seeds.split_once("..").expect("seeds are FIRST..END");
    for seed in first.trim().parse().unwrap()..end.trim().parse().unwrap() {
        let run = std::panic::catch_unwind(|| scenario(move || check(&mut Rng::with_seed(seed))));
        assert!(run.is_ok(), "seed {seed} fails");
    }
}

#[derive(Default)]
struct QueueModel {
    items: VecDeque<u64>,
    end: Option<Status>,
    is_cancelled: bool,
}

impl QueueModel {
    fn refusal(&self) -> Option<Status> {
        match self.end {
            Some(Status::Failed) => self.end,
            _ if self.is_cancelled => Some(Status::Cancelled),
            end => end,
        }
    }

    fn put(&mut self, item: u64, capacity: usize) -> Result<(), Status> {
        let full = (self.items.len() == capacity).then_some(Status::Timeout);
        self.refusal().or(full).map_or(Ok(()), Err)?;
        self.items.push_back(item);
        Ok(())
    }

    fn get(&mut self) -> Result<u64, Status> {
        let item = (!self.is_cancelled)
            .then(|| self.items.pop_front())
            .flatten();
        item.ok_or(self.refusal().unwrap_or(Status::Timeout))
    }

    fn end(&mut self, how: Status) {
        self.end = self.end.or((!self.is_cancelled).then_some(how));
    }
}

#[test]
fn a_queue_follows_its_model() {
    for_each_seed(500, |rng| {
        let capacity = [1, 2, 5, 1 << 40, UNBOUNDED][rng.usize(..5)];
        let (ledger, mut model) = (Ledger::default(), QueueModel::default());
        let (producer, consumer) = queue::bounded(capacity).unwrap();
        let (mut producers, mut consumers) = (vec![producer], vec![consumer]);
        for value in 0..150 {
            match (
                rng.u32(..200),
                rng.choice(&producers),
                rng.choice(&consumers),
            ) {
                (..90, Some(producer), _) => {
                    let put = producer.put_timeout(ledger.item(value), NOW);
                    assert_eq!(
                        put.map_err(|it| it.error.status()),
                        model.put(value, capacity)
                    );
                }
                (90..175, _, Some(consumer)) => {
                    let got = consumer.get_timeout(NOW).map(|item| item.0);
                    assert_eq!(got.map_err(|error| error.status()), model.get());
                    assert_eq!(consumer.stats().unwrap().queued, model.items.len() as u64);
                }
                (175..182, Some(producer), _) => producers.push(producer.clone()),
                (182..189, _, Some(consumer)) => consumers.push(consumer.clone()),
                (189..193, Some(_), _) => drop(producers.swap_remove(0)),
                (193..197, _, Some(_)) => drop(consumers.swap_remove(0)),
                (197, Some(producer), _) => model.end((producer.close(), Status::Closed).1),
                (198, Some(producer), _) => {
                    model.end((producer.fail(Error::failed("")), Status::Failed).1)
                }
                (199, _, Some(consumer)) => model.is_cancelled = consumer.cancel().is_ok(),
                _ => {}
            }
            if producers.is_empty() {
                model.end(Status::Closed);
            }
            if consumers.is_empty() {
                (model.is_cancelled, model.items) = (true, VecDeque::new());
            }
            assert_eq!(ledger.alive(), model.items.len() as isize);
        }
    });
}

/// What becomes of one job.
struct Expected {
    job: Job<u64>,
    id: u64,
    outcome: Result<(), Status>,
}

/// While the only worker is held, nothing starts, so the model knows each job's fate.
#[test]
fn a_pool_follows_its_model() {
    for_each_seed(200, |rng| {
        let (pool, ledger, ran) = (
            Pool::new(1).unwrap(),
            Ledger::default(),
            Arc::new(Mutex::new(vec![])),
        );
        let (trap, _) = occupy(&pool);
        let (mut jobs, mut refusal) = (Vec::<Expected>::new(), None);
        for id in 0..40 {
            match rng.u32(..100) {
                ..70 => {
                    let (item, ran, fails) = (ledger.item(id), ran.clone(), rng.u8(..5) == 0);
                    let submitted = pool.submit(move || {
                        let item = item;
                        ran.lock().unwrap().push(id);
                        (!fails)
                            .then_some(item.0)
                            .ok_or(Error::failed("on purpose"))
                    });
                    assert_eq!(submitted.as_ref().err().map(Error::status), refusal);
                    let outcome = if fails { Err(Status::Failed) } else { Ok(()) };
                    jobs.extend(submitted.map(|job| Expected { job, id, outcome }));
                }
                70..98 => rng.choice(&mut jobs).into_iter().for_each(|chosen| {
                    chosen.job.cancel().unwrap();
                    chosen.outcome = Err(Status::Cancelled);
                }),
                98 => {
                    refusal = pool
                        .close()
                        .map(|()| refusal.or(Some(Status::Closed)))
                        .unwrap()
                }
                _ => {
                    refusal = pool.cancel().map(|()| Some(Status::Cancelled)).unwrap();
                    jobs.iter_mut()
                        .for_each(|it| it.outcome = Err(Status::Cancelled));
                }
            }
        }
        trap.exit.open();
        pool.wait(PATIENTLY).unwrap();
        let to_run = jobs
            .iter()
            .filter(|it| it.outcome != Err(Status::Cancelled));
        assert_eq!(
            *ran.lock().unwrap(),
            to_run.map(|it| it.id).collect::<Vec<_>>()
        );
        assert_eq!(
            (ledger.alive(), pool.stats().unwrap().consumed),
            (0, jobs.len() as u64 + 1)
        );
        for Expected { job, id, outcome } in jobs {
            assert_eq!(
                job.join().map_err(|error| error.status()),
                outcome.map(|()| id)
            );
        }
    });
}

/// The model of a map is a loop that stops at the first error.
#[test]
fn maps_that_share_a_pool_follow_their_model() {
    for_each_seed(400, |rng| {
        let (pool, ledger) = (Pool::new(rng.usize(1..5)).unwrap(), Ledger::default());
        let start = |_| {
            let (length, bad_read, bad_item) = (rng.u64(..60), rng.u64(..200), rng.u64(..200));
            let check = move |item: Counted, bad| match item.0 == bad {
                true => Err(Error::failed("on purpose")),
                false => Ok(item),
            };
            let (is_unordered, closed) = (rng.bool(), Latch::default());
            let items = ledger
                .endless()
                .take(length as usize)
                .map(move |it| check(it, bad_read));
            let source = Source::fallible(items).on_close(closed.opener());
            let options = MapOptions::new()
                .in_flight(rng.usize(1..9))
                .source_thread(rng.bool());
            let options = options.unordered(is_unordered).stop_timeout(PATIENTLY);
            let map = options
                .start(&pool, source, move |it| check(it, bad_item))
                .unwrap();
            let good = length.min(bad_read).min(bad_item);
            let end = if good < length {
                Status::Failed
            } else {
                Status::Closed
            };
            let is_exact = !is_unordered || bad_item >= length.min(bad_read);
            (map, Vec::new(), closed, (good, end, is_unordered, is_exact))
        };
        let mut maps: Vec<_> = (0..3).map(start).collect();
        let _pool_may_go_first = rng.bool().then_some(pool);
        while !maps.is_empty() {
            let chosen = rng.usize(..maps.len());
            let (map, seen, _, (good, end, is_unordered, is_exact)) = &mut maps[chosen];
            match (rng.u8(..80) > 0).then(|| map.get()) {
                Some(Ok(item)) => {
                    assert!(
                        !seen.contains(&item.0) && (*is_unordered || item.0 == seen.len() as u64)
                    );
                    seen.push(item.0);
                    continue;
                }
                Some(Err(error)) => {
                    seen.sort_unstable();
                    assert_eq!(error.status(), *end);
                    assert!(!*is_exact || seen.iter().copied().eq(0..*good));
                }
                None => {}
            }
            let (map, _, closed, _) = maps.swap_remove(chosen);
            drop(map);
            assert!(closed.is_open());
        }
        assert_eq!(ledger.alive(), 0);
    });
}
