//! The guard's state machine under seeded random orders of events, views and pauses.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::limits::Limits;
use super::machine::{Action, Event, Machine, View};
use crate::Deadline;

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
        ..Limits::default()
    }
}

/// As on the board, the facts only grow, while sections come and go.
fn drift(view: &mut View, random: &mut Rng) {
    match random.u8(..8) {
        0 => view.all_heard = true,
        1 => view.all_told = true,
        2 => view.held_here = random.bool().then(|| span(random)),
        3 => view.held_elsewhere = random.bool().then(|| span(random)),
        4 => view.awaits_better_cause = false,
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
                    Event::Tick,
                    Event::Tick,
                    Event::Tick,
                    Event::Notice,
                    Event::Finish,
                ])
                .unwrap();
            let actions = machine.on(event, &view, &limits, now);
            assert!(
                actions.iter().all(|&action| action == Action::Clean),
                "seed {seed}: {actions:?}"
            );
            assert_eq!(machine.exit_by(&limits), Deadline::Never, "seed {seed}");
        }
    }
}

#[test]
fn never_both_hooks_and_nothing_before_its_time() {
    let events = [
        Event::Tick,
        Event::Tick,
        Event::Tick,
        Event::Notice,
        Event::Finish,
        Event::Fail,
        Event::Unwound,
    ];
    let (mut cleans, mut aborts) = (0, 0);
    for seed in 0..RUNS {
        let random = &mut Rng::with_seed(seed);
        let (limits, mut machine, mut now) = (limits(random), Machine::default(), Instant::now());
        let mut view = View {
            awaits_better_cause: random.bool(),
            has_save_to_make: random.bool(),
            ..View::default()
        };
        let (mut done, mut failed_at) = (Vec::new(), None);
        for _ in 0..40 {
            now += span(random);
            drift(&mut view, random);
            let event = if random.u8(..60) == 0 {
                Event::End
            } else {
                random.choice(events).unwrap()
            };
            view.has_cause |= event == Event::Fail || random.u8(..10) == 0;
            failed_at = failed_at.or(view.has_cause.then_some(now));
            let holds = |limit: Option<Duration>| {
                limit
                    .zip(failed_at)
                    .is_some_and(|(limit, since)| now < since + limit)
            };
            for action in machine.on(event, &view, &limits, now) {
                let is_in_order = match action {
                    Action::Clean => !view.has_cause,
                    Action::CancelReadAhead => {
                        done.contains(&Action::Announce) && !holds(view.held_here)
                    }
                    Action::Abort | Action::GraceOver | Action::DeadlineOver => {
                        done.contains(&Action::Announce)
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
        let [cleaned, aborted] = [Action::Clean, Action::Abort].map(|hook| done.contains(&hook));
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
            awaits_better_cause: random.bool(),
            has_save_to_make: random.bool(),
            ..View::default()
        };
        (0..random.u8(..8)).for_each(|_| drift(&mut view, random));
        let mut event = random.choice([Event::Tick, Event::Fail]).unwrap();
        while !machine
            .on(event, &view, &limits, now)
            .iter()
            .any(|action| matches!(action, Action::GraceOver | Action::DeadlineOver))
        {
            let Deadline::At(next) = machine.wake_at(&limits, now) else {
                panic!("seed {seed}: it would sleep for ever")
            };
            assert!(
                Deadline::At(next) <= machine.exit_by(&limits),
                "seed {seed}: the watchdog would come first"
            );
            (now, event) = (next, Event::Tick);
        }
    }
}
