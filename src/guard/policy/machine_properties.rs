//! The guard's state machine under seeded random orders of events, views and pauses.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::machine::{Input, Machine, Output, View};
use crate::Deadline;
use crate::guard::config::Limits;

const RUNS: u64 = 3000;

fn span(random: &mut Rng) -> Duration {
    Duration::from_millis(random.choice([0, 1, 150, 1000, 20_000, 700_000]).unwrap())
}

fn limits(random: &mut Rng) -> Limits {
    Limits {
        grace: span(random),
        deadline: span(random),
        notice: span(random),
        may_exit: random.u8(..4) > 0,
        abort_ends_job: random.bool(),
        ..Limits::default()
    }
}

/// As in a replica, the facts only grow, while sections come and go.
fn drift(view: &mut View, random: &mut Rng) {
    match random.u8(..8) {
        0 => view.all_heard = true,
        1 => view.all_told = true,
        2 => view.held_here = random.bool().then(|| span(random)),
        3 => view.held_elsewhere = random.bool().then(|| span(random)),
        4 => view.explanation_wait = Duration::ZERO,
        _ => {}
    }
}

#[test]
fn a_healthy_job_is_never_ended() {
    for seed in 0..RUNS {
        let random = &mut Rng::with_seed(seed);
        let (limits, mut machine, mut view, mut now) = (
            limits(random),
            Machine::default(),
            View::default(),
            Instant::now(),
        );
        for _ in 0..40 {
            now += span(random) * 10;
            drift(&mut view, random);
            let event = random
                .choice([
                    Input::Tick,
                    Input::Tick,
                    Input::Tick,
                    Input::Notice,
                    Input::Finish,
                ])
                .unwrap();
            let actions = machine.on(event, &view, &limits, now);
            assert!(
                actions.iter().all(|&action| action == Output::Clean),
                "seed {seed}: {actions:?}"
            );
            assert_eq!(machine.exit_by(&limits), Deadline::Never, "seed {seed}");
        }
    }
}

#[test]
fn never_both_hooks_and_nothing_before_its_time() {
    let events = [
        Input::Tick,
        Input::Tick,
        Input::Tick,
        Input::Notice,
        Input::Finish,
        Input::Fail,
        Input::Unwound,
    ];
    let (mut cleans, mut aborts) = (0, 0);
    for seed in 0..RUNS {
        let random = &mut Rng::with_seed(seed);
        let (limits, mut machine, mut now) = (limits(random), Machine::default(), Instant::now());
        let mut view = View {
            explanation_wait: span(random),
            has_save_to_make: random.bool(),
            ..View::default()
        };
        let (mut done, mut failed_at) = (Vec::new(), None);
        for _ in 0..40 {
            now += span(random);
            drift(&mut view, random);
            let event = if random.u8(..60) == 0 {
                Input::End
            } else {
                random.choice(events).unwrap()
            };
            view.has_cause |= event == Input::Fail || random.u8(..10) == 0;
            failed_at = failed_at.or(view.has_cause.then_some(now));
            let holds = |limit: Option<Duration>| {
                limit
                    .zip(failed_at)
                    .is_some_and(|(limit, since)| now < since + limit)
            };
            for action in machine.on(event, &view, &limits, now) {
                let is_in_order = match action {
                    Output::Clean => !view.has_cause,
                    Output::CancelReadAhead => {
                        done.contains(&Output::Announce) && !holds(view.held_here)
                    }
                    Output::Abort | Output::GraceOver | Output::DeadlineOver => {
                        done.contains(&Output::Announce)
                            && !holds(view.held_here.max(view.held_elsewhere))
                    }
                    _ => view.has_cause,
                };
                assert!(
                    is_in_order && !done.contains(&action) && !machine.is_over(),
                    "seed {seed}: {action:?} after {done:?}"
                );
                done.push(action);
            }
        }
        let [cleaned, aborted] = [Output::Clean, Output::Abort].map(|hook| done.contains(&hook));
        assert!(!(cleaned && aborted), "seed {seed}");
        (cleans, aborts) = (cleans + u64::from(cleaned), aborts + u64::from(aborted));
    }
    assert!(
        cleans > RUNS / 10 && aborts > RUNS / 10,
        "the runs must reach both hooks"
    );
}

#[test]
fn a_failed_job_always_ends_with_no_help_but_the_clock() {
    for seed in 0..RUNS {
        let random = &mut Rng::with_seed(seed);
        let (limits, mut machine, mut now) = (limits(random), Machine::default(), Instant::now());
        let mut view = View {
            has_cause: true,
            spared_until: random.bool().then(|| Deadline::At(now + span(random))),
            explanation_wait: span(random),
            has_save_to_make: random.bool(),
            ..View::default()
        };
        (0..random.u8(..8)).for_each(|_| drift(&mut view, random));
        let mut event = random.choice([Input::Tick, Input::Fail]).unwrap();
        while !machine
            .on(event, &view, &limits, now)
            .iter()
            .any(|action| matches!(action, Output::GraceOver | Output::DeadlineOver))
        {
            let Deadline::At(next) = machine.wake_at(&limits, now) else {
                panic!("seed {seed}: it would sleep for ever")
            };
            assert!(
                Deadline::At(next) <= machine.exit_by(&limits),
                "seed {seed}: the watchdog would come first"
            );
            (now, event) = (next, Input::Tick);
        }
    }
}

#[test]
fn a_stuck_rank_outlasts_its_own_hold_on_an_abort() {
    let (mut machine, mut limits, mut now) =
        (Machine::default(), Limits::default(), Instant::now());
    limits.abort_ends_job = true;
    let view = View {
        has_cause: true,
        all_heard: true,
        all_told: true,
        has_save_to_make: true,
        ..View::default()
    };
    let mut let_go = None;
    while !(machine.on(Input::Tick, &view, &limits, now)).contains(&Output::GraceOver) {
        let_go = let_go.or(machine.hold(&view, &limits, now).is_none().then_some(now));
        now += Duration::from_millis(100);
    }
    assert_eq!(let_go.map(|at| now - at), Some(limits.grace));
}
