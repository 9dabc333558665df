//! Loom models of the real workers and jobs. Each has a patch in tests/rust/mutations/ that makes it fail.

use std::sync::Arc;
use std::time::Duration;

use loom::thread::{JoinHandle, spawn};

use super::Job;
use super::workers::Workers;
use crate::registry::Listed;
use crate::sync::check_orders;

fn one_worker() -> (Arc<Workers>, JoinHandle<()>) {
    let workers = Arc::new(Workers::new(1, "model", false, false));
    let own = workers.clone();
    (workers, spawn(move || own.work()))
}

#[test]
fn loom_closed_pool_finishes_its_job() {
    check_orders(|| {
        let (workers, worker) = one_worker();
        let job = Job::submit(&workers, || || Ok(7)).unwrap();
        workers.close();
        worker.join().unwrap();
        job.wait(Duration::ZERO).unwrap();
    });
}

#[test]
fn loom_cancelled_job_runs_or_says_that_it_did_not() {
    check_orders(|| {
        let (workers, worker) = one_worker();
        let (ran, runs) = std::sync::mpsc::channel();
        let job = Job::submit(&workers, || move || Ok(ran.send(()))).unwrap();
        workers.cancel(&super::handle::CANCELLED);
        let outcome = job.wait(Duration::MAX);
        worker.join().unwrap();
        assert_eq!(outcome.is_ok(), runs.try_recv().is_ok());
        assert!(!workers.has_jobs());
    });
}
