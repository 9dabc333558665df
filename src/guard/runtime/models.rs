//! Loom models of the guard: every interleaving of its threads, on the real code.

use std::time::Instant;

use loom::sync::{Arc, Mutex};
use loom::thread;

use super::steps::Steps;
use crate::guard::config::Limits;
use crate::guard::policy::machine::{Input, Machine, Output, View};

/// One thread finishes while another fails, and the guard's own thread hears of a peer's failure.
#[test]
fn loom_guard_runs_one_hook() {
    loom::model(|| {
        let agreed = View {
            all_heard: true,
            all_told: true,
            ..View::default()
        };
        let job = Arc::new(Mutex::new((Machine::default(), agreed, Vec::new())));
        let scripts: [&[(Input, bool)]; 3] = [
            &[(Input::Finish, false)],
            &[(Input::Fail, true), (Input::Unwound, true)],
            &[(Input::Tick, true)],
        ];
        let threads = scripts.map(|script| {
            let job = Arc::clone(&job);
            thread::spawn(move || {
                for &(event, has_cause) in script {
                    let (machine, view, done) = &mut *job.lock().unwrap();
                    view.has_cause |= has_cause;
                    done.extend(machine.on(event, view, &Limits::default(), Instant::now()));
                }
            })
        });
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        let done = &job.lock().unwrap().2;
        assert_eq!(
            done.iter()
                .filter(|action| matches!(action, Output::Clean | Output::Abort))
                .count(),
            1,
            "{done:?}"
        );
    });
}

/// The count that a rank answers a stop request with is the last that its trainer reaches unasked.
#[test]
fn loom_guard_no_step_slips_by() {
    loom::model(|| {
        let steps = Arc::new(Steps::default());
        let shared = Arc::clone(&steps);
        let trainer =
            thread::spawn(move || (0..3).take_while(|_| shared.try_step()).count() as u64);
        let answer = steps.divert();
        assert_eq!(trainer.join().unwrap(), answer);
    });
}
