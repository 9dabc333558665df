//! A query and a notice in the simulator, where a packet takes 0.1 to 0.4 ms and a rank 0.2 ms to wake.
//!
//! The times are the protocol's own: hops, batches and timeouts. Computing takes no time there.

use std::time::Duration;

use unhang::lifeline::simulator::{Simulation, error_of};
use unhang::lifeline::{Fact, News};

const PATIENCE: Duration = Duration::from_secs(60);
const STACK_BYTES: usize = 1024;
const DIFFERENT_STACKS: u32 = 4;

/// Each with its name and unit.
pub fn figures(seed: u64, size: u32) -> Vec<(String, &'static str, f64)> {
    let mut job = Simulation::new(seed);
    job.spawn(size).for_each(|id| job.enter(id));
    let is_whole =
        |job: &Simulation| (0..size).all(|id| job.replicas(id).own().joined().covers(size));
    job.run_until(PATIENCE, is_whole).expect("every rank joins");
    job.run_for(Duration::from_secs(1));

    job.answerer = Box::new(|rank, _| {
        Some(vec![vec![
            rank.min(DIFFERENT_STACKS - 1) as u8;
            STACK_BYTES
        ]])
    });
    let (last, bytes_before) = (size - 1, job.traffic().bytes);
    job.act(last, |lifeline, _| lifeline.ask(Vec::new(), PATIENCE));
    let is_answered = |news: &News| matches!(news, News::Answers { answers, .. } if answers.unanswered.is_empty());
    let query = job.run_until(PATIENCE, |job| job.news(last).iter().any(is_answered));
    let bytes = (job.traffic().bytes - bytes_before) as f64 / f64::from(size);
    job.run_for(Duration::from_secs(3));

    job.set_stopped(0, true);
    job.post(last, Fact::Cause(error_of(last, job.now())));
    let notice = job.run_until(PATIENCE, |job| {
        (1..size).all(|id| job.replicas(id).own().cause().is_some())
    });

    let ms = |taken: Option<Duration>| taken.expect("it ends").as_secs_f64() * 1e3;
    vec![
        (
            format!("{size} simulated ranks answer a query"),
            "ms",
            ms(query),
        ),
        (
            format!("Sent by each of {size} simulated ranks for answers of 1 KiB"),
            "bytes",
            bytes,
        ),
        (
            format!("A notice reaches {size} simulated ranks round a stopped root"),
            "ms",
            ms(notice),
        ),
    ]
}
