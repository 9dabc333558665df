//! The pool and its jobs.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use unhang::pool::{self, Job, Options, Pool};
use unhang::registry::{self, State, ThreadHooks};
use unhang::{Error, Result, Status};

use crate::support::*;

/// Submits a job that holds a worker until the trap is opened.
pub fn occupy(pool: &Pool) -> (Trap, Job<bool>) {
    let trap = Trap::default();
    let own = trap.clone();
    let job = pool.submit(move || {
        own.enter();
        Ok(registry::cancelled())
    });
    trap.entered.wait();
    (trap, job.unwrap())
}

#[test]
fn every_worker_has_its_name_and_index() {
    scenario(|| {
        let pool = Options::new().workers(3).name("io").start().unwrap();
        let together = Arc::new(Barrier::new(3));
        let jobs = [(); 3].map(|()| {
            let together = together.clone();
            pool.submit(move || {
                together.wait();
                let name = std::thread::current().name().unwrap().to_owned();
                Ok(format!("{name} {:?}", pool::worker_index()))
            })
        });
        let mut names = jobs.map(|job| job.unwrap().join().unwrap());
        names.sort();
        assert_eq!(names, ["io-0 Some(0)", "io-1 Some(1)", "io-2 Some(2)"]);
        assert_eq!(pool::worker_index(), None);
        drop(pool);
        assert_eq!(registry::census(), []);
    });
}

#[test]
fn a_bad_number_of_workers_is_refused() {
    scenario(|| {
        for workers in [0, pool::MOST_WORKERS + 1, usize::MAX] {
            assert!(
                error(Pool::new(workers))
                    .message()
                    .contains(&workers.to_string())
            );
        }
    });
}

#[test]
fn a_job_that_panics_fails_alone() {
    scenario(|| {
        let pool = Pool::new(1).unwrap();
        let failure = error(pool.submit::<()>(|| panic!("out of range")).unwrap().join());
        assert_eq!(
            (failure.status(), failure.message()),
            (Status::Failed, "panicked: out of range")
        );
        assert_eq!(pool.submit(|| Ok(2)).unwrap().join().unwrap(), 2);
    });
}

#[test]
fn a_dropped_pool_finishes_its_jobs() {
    scenario(|| {
        let pool = Options::new().workers(1).stop_timeout(NOW).start().unwrap();
        let (trap, _) = occupy(&pool);
        let last = pool.submit(|| Ok("saved")).unwrap();
        drop(pool);
        assert!(
            error(registry::wait_for_jobs(BRIEFLY))
                .message()
                .contains("\"pool\"")
        );
        trap.exit.open();
        registry::wait_for_jobs(PATIENTLY).unwrap();
        last.wait(NOW).unwrap();
    });
}

#[test]
fn cancel_needs_no_free_worker_and_tells_the_running_job() {
    scenario(|| {
        let (pool, ledger) = (Pool::new(1).unwrap(), Ledger::default());
        let (trap, running) = occupy(&pool);
        let item = ledger.item(0);
        let queued = pool.submit(move || Ok(item)).unwrap();
        pool.cancel().unwrap();
        assert_eq!(status(queued.wait(PATIENTLY)), Status::Cancelled);
        assert_eq!(status(pool.submit(|| Ok(()))), Status::Cancelled);
        assert_eq!(ledger.alive(), 1, "a cancel only signals");
        assert!(error(pool.wait(BRIEFLY)).message().contains("\"pool-0\""));
        assert_eq!(pool.stats().unwrap().state, State::Stuck);
        trap.exit.open();
        pool.wait(PATIENTLY).unwrap();
        assert_eq!((running.join().unwrap(), ledger.alive()), (true, 0));
    });
}

fn fibonacci(pool: &Arc<Pool>, n: u64, patience: Duration) -> Result<u64> {
    if n < 2 {
        return Ok(n);
    }
    let jobs = [n - 1, n - 2].map(|n| {
        let own = pool.clone();
        pool.submit(move || fibonacci(&own, n, patience))
    });
    let wait_and_join =
        |job: Result<Job<u64>>| job.and_then(|job| job.wait(patience).and(job.join()));
    jobs.into_iter().map(wait_and_join).sum()
}

#[test]
fn jobs_may_wait_for_the_jobs_that_they_submit() {
    scenario(|| {
        for (workers, patience) in [(1, Duration::MAX), (1, PATIENTLY), (3, PATIENTLY)] {
            let pool = Arc::new(Pool::new(workers).unwrap());
            assert_eq!(fibonacci(&pool, 12, patience).unwrap(), 144);
        }
    });
}

#[test]
fn jobs_that_wait_for_all_jobs_do_not_wait_for_each_other() {
    scenario(|| {
        let pool = Pool::new(2).unwrap();
        let jobs = [(); 5].map(|()| pool.submit(|| registry::wait_for_jobs(Duration::MAX)));
        jobs.into_iter()
            .for_each(|job| job.unwrap().join().unwrap());
    });
}

#[test]
fn its_own_job_may_wait_for_it_and_drop_it() {
    scenario(|| {
        let pool = Options::new()
            .workers(2)
            .stop_timeout(Duration::MAX)
            .start()
            .unwrap();
        let (send, receive) = std::sync::mpsc::channel::<Pool>();
        let job = pool.submit(move || receive.recv().unwrap().wait(Duration::MAX));
        send.send(pool).unwrap();
        job.unwrap().join().unwrap();
    });
}

struct NoDevice(Latch);

impl ThreadHooks for NoDevice {
    fn start(&self, _: usize) -> Result<()> {
        self.0.wait();
        Err(Error::failed("no device"))
    }
    fn stop(&self, _: usize) {
        std::process::abort();
    }
}

#[test]
fn a_start_hook_that_fails_reaches_every_result() {
    scenario(|| {
        let start = Latch::default();
        let pool = Options::new()
            .workers(2)
            .hooks(NoDevice(start.clone()))
            .start()
            .unwrap();
        let (job, map) = (pool.submit(|| Ok(())).unwrap(), pool.map(0.., Ok).unwrap());
        start.open();
        for failure in [
            error(job.join()),
            error(map.get()),
            error(pool.submit(|| Ok(()))),
        ] {
            assert_eq!(
                (failure.status(), failure.message()),
                (Status::Failed, "no device")
            );
        }
    });
}
