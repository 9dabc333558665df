use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use super::*;
use crate::{Error, Status};

fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(30))
}

#[test]
fn racing_threads_initialise_once() {
    let (runs, start) = (AtomicUsize::new(0), Barrier::new(16));
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                start.wait();
                let init = || {
                    thread::yield_now();
                    runs.fetch_add(1, Ordering::Relaxed);
                    Ok(())
                };
                call("raced", soon(), init).unwrap();
                assert_eq!(runs.load(Ordering::Relaxed), 1);
            });
        }
    });
}

#[test]
fn a_failure_or_a_panic_lets_the_next_caller_try() {
    let failed = call("flaky", soon(), || Err(Error::failed("no disk")));
    assert_eq!(failed.unwrap_err().message(), "no disk");
    assert!(std::panic::catch_unwind(|| call("flaky", soon(), || panic!("bug"))).is_err());
    begin("flaky", soon()).unwrap().unwrap().complete();
    assert!(begin("flaky", soon()).unwrap().is_none());
}

#[test]
fn a_cycle_in_one_thread_names_only_its_own_keys() {
    let _claims = ["outside", "z", "m", "a"].map(|key| begin(key, soon()).unwrap());
    let error = begin("z", soon()).err().unwrap();
    assert_eq!(error.status(), Status::Cycle);
    let expected = r#"each other: "z" -> "m" -> "a" -> "z";"#;
    assert!(error.message().contains(expected), "{error}");
}

#[test]
fn a_cycle_across_three_threads_fails_one_and_frees_the_rest() {
    let (keys, all_claimed) = (["ring 0", "ring 1", "ring 2"], Barrier::new(3));
    let nest = |n: usize| {
        let _claim = begin(keys[n], soon());
        all_claimed.wait();
        call(keys[(n + 1) % 3], soon(), || Ok(())).err()
    };
    let errors: Vec<_> = thread::scope(|scope| {
        let threads = [0, 1, 2].map(|n| scope.spawn(move || nest(n)));
        let ended = threads.into_iter().map(|thread| thread.join().unwrap());
        ended.flatten().collect()
    });
    assert_eq!(errors.len(), 1, "{errors:?}");
    assert!(keys.iter().all(|key| errors[0].message().contains(key)));
}

#[test]
fn a_wait_times_out_and_only_an_idle_key_is_forgotten() {
    let claim = begin("slow", soon()).unwrap().unwrap();
    let brief = Deadline::after(Duration::from_millis(5));
    let waiter = thread::spawn(move || call("slow", brief, || Ok(())));
    let waited = waiter.join().unwrap();
    assert_eq!(waited.unwrap_err().status(), Status::Timeout);
    assert_eq!(forget("slow").unwrap_err().status(), Status::Invalid);
    claim.complete();
    forget("slow").unwrap();
    assert!(begin("slow", soon()).unwrap().is_some());
}
