//! The process's exit. Each test runs itself again as a child, which never returns.

use std::process::{Command, exit};
use std::time::Duration;

use unhang::pool::{MapOptions, Pool};
use unhang::prefetch::{self, Prefetch, Source};
use unhang::registry::{State, Stats};
use unhang::{Error, Result, queue};

use crate::support::*;

/// The child's exit status, and what it printed.
fn in_child(program: fn() -> Result<()>) -> (i32, String) {
    const MARK: &str = "FLOW_TEST_IS_CHILD";
    if std::env::var_os(MARK).is_some() {
        // SAFETY: no argument is a pointer. The signal ends a child that hangs.
        unsafe { libc::alarm(PATIENTLY.as_secs() as u32) };
        panic!("the child did not exit: {:?}", program());
    }
    let mut child = Command::new("env");
    child.args(std::env::var_os("TEST_EMULATOR"));
    child.arg(std::env::current_exe().unwrap());
    child.args([
        "--exact",
        std::thread::current().name().unwrap(),
        "--nocapture",
    ]);
    let output = child.env(MARK, "1").output().unwrap();
    (
        output.status.code().unwrap_or(-1),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn say(text: &'static str) -> impl FnOnce() -> Result<()> {
    move || {
        eprintln!("{text}");
        Ok(())
    }
}

#[test]
fn jobs_are_finished_with_their_read_ahead_and_then_sources_are_closed() {
    let outcome = in_child(|| {
        let pool = Pool::new(1)?;
        let _batches =
            prefetch::Options::new().start(Source::new(0..).on_close(|| eprintln!("closed")))?;
        let shards =
            Prefetch::new((0..20).inspect(|_| std::thread::sleep(Duration::from_millis(5))))?;
        pool.submit(move || {
            shards
                .sum::<Result<u32>>()
                .map(|sum| eprintln!("saved {sum}"))
        })?;
        exit(3)
    });
    assert_eq!(outcome, (3, "saved 190\nclosed\n".into()));
}

#[test]
fn a_job_behind_a_blocked_map_is_finished() {
    let outcome = in_child(|| {
        let pool = Pool::new(1)?;
        let (producer, consumer) = queue::bounded::<u8>(1)?;
        let _map = MapOptions::new().start(&pool, consumer.into(), Ok)?;
        until(|| producer.stats().unwrap().consumer_wait > Duration::ZERO);
        pool.submit(say("saved"))?;
        exit(0)
    });
    assert_eq!(outcome, (0, "saved\n".into()));
}

#[test]
fn the_only_worker_may_exit_with_jobs_behind_it() {
    let outcome = in_child(|| {
        let (pool, go) = (Pool::new(1)?, Latch::default());
        let own = go.clone();
        pool.submit::<()>(move || {
            own.wait();
            exit(4)
        })?;
        pool.submit(say("saved"))?;
        go.open();
        Latch::default().wait();
        Ok(())
    });
    assert_eq!(outcome, (4, "saved\n".into()));
}

#[test]
fn a_job_that_a_cancelled_map_submits_is_finished() {
    let outcome = in_child(|| {
        let (pool, saver, entered) = (Pool::new(1)?, Pool::new(1)?, Latch::default());
        let (saver, own): (&Pool, _) = (Box::leak(Box::new(saver)), entered.clone());
        let _map = pool.map([0], move |_| {
            own.open();
            until(unhang::registry::cancelled);
            let save = || (std::thread::sleep(4 * BRIEFLY), say("saved")()).1;
            saver.submit(save).map(drop)
        })?;
        entered.wait();
        exit(0)
    });
    assert_eq!(outcome, (0, "saved\n".into()));
}

#[test]
fn stuck_sources_are_reported_once_and_the_status_is_kept() {
    let (status, printed) = in_child(|| {
        let _stuck = ["left", "right"].map(|name| {
            let trap = Trap::default();
            let own = trap.clone();
            let source = Source::new((0..).inspect(move |_| own.enter()));
            prefetch::Options::new()
                .name(name)
                .start(source)
                .inspect(|_| trap.entered.wait())
        });
        exit(5)
    });
    assert_eq!((status, printed.lines().count()), (5, 1), "{printed}");
    assert!(printed.contains(r#""left", "right""#), "{printed}");
}

#[test]
fn a_failure_that_nobody_waited_for_is_printed() {
    let outcome = in_child(|| {
        let pool = Pool::new(1)?;
        pool.submit::<()>(|| Err(Error::failed("seen")))?
            .join()
            .unwrap_err();
        pool.submit::<()>(|| Err(Error::failed("disk full")))?;
        exit(0)
    });
    assert_eq!(
        outcome,
        (
            0,
            "unhang: a job of pool \"pool\" failed: disk full\n".into()
        )
    );
}

struct Broken;

impl unhang::registry::ThreadHooks for Broken {
    fn start(&self, _: usize) -> Result<()> {
        Err(Error::failed("no device"))
    }
}

#[test]
fn failures_whose_owners_outlive_the_process_are_printed_once_each() {
    let (status, printed) = in_child(|| {
        let has_failed = |stats: Result<Stats>| stats.unwrap().state == State::Failed;
        let pool = Pool::new(1)?;
        let _job = pool.submit::<()>(|| Err(Error::failed("disk full")))?;
        pool.wait(PATIENTLY)?;
        let broken = unhang::pool::Options::new().workers(3).name("broken");
        let broken = broken.hooks(Broken).start()?;
        until(|| has_failed(broken.stats()));

        let (_producer, consumer) = queue::bounded::<u8>(1)?;
        consumer.cancel()?;
        let passes_a_stop_on = prefetch::Options::new().start(consumer.into())?;
        until(|| has_failed(passes_a_stop_on.stats()));
        exit(0)
    });
    let expected = [
        r#"unhang: a job of pool "pool" failed: disk full"#,
        r#"unhang: pool "broken" failed, and nobody collected the error: no device"#,
    ];
    assert_eq!((status, printed.lines().collect()), (0, expected.to_vec()));
}
