//! Seeded jobs with noisy steps, sampled at random about 100 times a second for 10 s.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::{Activity, Finding, Profile, Samples, Slow, find};
use crate::calls::{Call, Group, GroupRecord, Operation, Part, Progress, Records};
use crate::lifeline::RankSet;

const SEEDS: u64 = 60;

/// A stack, what it does, and for how many milliseconds of a step.
type Phase = (&'static str, Activity, f64);

fn usual() -> Vec<Phase> {
    vec![
        ("main next", Activity::Data, 5.0),
        ("main step forward", Activity::Work, 45.0),
        ("main step backward", Activity::Work, 50.0),
    ]
}

fn scaled(by: f64) -> Vec<Phase> {
    usual()
        .into_iter()
        .map(|(stack, activity, time)| (stack, activity, time * by))
        .collect()
}

/// Each step lasts until the last rank is ready, and then for 20 ms in the engine.
fn sample(seed: u64, ranks: &[Vec<Phase>]) -> Samples<&'static str> {
    let mut random = Rng::with_seed(seed);
    let mut noise = |spread: f64| 1.0 + spread * (2.0 * random.f64() - 1.0);
    // Even level ranks differ a little, for good.
    let paces: Vec<_> = ranks.iter().map(|_| noise(0.02)).collect();
    let (mut stacks, mut now, mut steps) = (Vec::new(), 0.0, 0);
    let mut seen = vec![(0.0, BTreeMap::new()); ranks.len()];
    while now < 10_000.0 {
        let mut lines: Vec<Vec<Phase>> = ranks.to_vec();
        for (line, pace) in lines.iter_mut().zip(&paces) {
            let mut end = now;
            for phase in line {
                end += phase.2 * pace * noise(0.15);
                phase.2 = end;
            }
        }
        now = lines
            .iter()
            .flatten()
            .map(|phase| phase.2)
            .fold(now, f64::max)
            + 20.0;
        steps += 1;
        for (line, (next, counts)) in lines.iter().zip(&mut seen) {
            while *next < now {
                let phase = line.iter().find(|phase| *next < phase.2);
                let (stack, activity, _) =
                    *phase.unwrap_or(&("main all_reduce", Activity::Engine, 0.0));
                let index = stacks
                    .iter()
                    .position(|&it| it == stack)
                    .unwrap_or(stacks.len());
                stacks.extend((index == stacks.len()).then_some(stack));
                *counts.entry((index as u32, activity)).or_default() += 1;
                *next += 10.0 * noise(1.0);
            }
        }
    }
    let profile = |(rank, (_, counts)): (u32, (f64, BTreeMap<_, u32>))| {
        let counts = counts
            .into_iter()
            .map(|((stack, activity), count)| (stack, activity, count));
        Profile {
            rank,
            steps,
            collectives: steps,
            counts: counts.collect(),
        }
    };
    Samples {
        world_size: ranks.len() as u32,
        duration: Duration::from_secs_f64(now / 1e3),
        stacks: stacks
            .iter()
            .map(|stack| stack.split(' ').collect())
            .collect(),
        profiles: (0..).zip(seen).map(profile).collect(),
    }
}

fn slow(seed: u64, ranks: &[Vec<Phase>], records: &Records) -> Option<Slow<&'static str>> {
    match find(&sample(seed, ranks), records).unwrap() {
        Finding::Healthy => None,
        Finding::Slow(slow) => Some(slow),
    }
}

fn job(seed: u64) -> Vec<Vec<Phase>> {
    vec![usual(); [2, 3, 4, 8, 32][seed as usize % 5]]
}

#[test]
fn level_ranks_are_healthy() {
    for seed in 0..SEEDS * 3 {
        assert_eq!(
            slow(seed, &job(seed), &Records::default()),
            None,
            "seed {seed}"
        );
    }
}

#[test]
fn a_rank_that_is_a_fifth_slower_is_found_with_its_frame_and_its_cost() {
    let with = |phase| [usual(), vec![phase]].concat();
    let troubles = [
        (scaled(1.2), Activity::Work, "main step"),
        (
            with(("main step augment resize", Activity::Work, 20.0)),
            Activity::Work,
            "main step augment resize",
        ),
        (
            with(("main next", Activity::Data, 20.0)),
            Activity::Data,
            "main next",
        ),
    ];
    for seed in 0..SEEDS {
        for (phases, activity, stack) in &troubles {
            let mut ranks = job(seed);
            ranks[1] = phases.clone();
            let found = slow(seed, &ranks, &Records::default())
                .unwrap_or_else(|| panic!("seed {seed}, {stack}"));
            assert_eq!(
                (&found.ranks, found.activity),
                (&RankSet::of(1), *activity),
                "seed {seed}"
            );
            assert!(
                found.stack.join(" ").starts_with(stack),
                "seed {seed}: {found:?}"
            );
            assert!(
                (found.cost - 20.0 / 140.0).abs() < 0.06,
                "seed {seed}: {found:?}"
            );
        }
    }
}

/// Each pipeline has a group of its own, and so has each stage.
fn pipelines(stages: u32, replicas: u32) -> Records {
    let record = |rank: u32| {
        let (stage, replica) = (rank % stages, rank / stages);
        let peers = [stage.wrapping_sub(1), stage + 1]
            .into_iter()
            .filter(|&it| it < stages);
        let send = |peer| Call {
            operation: Operation::Send,
            number: 1,
            peer: Some(peer),
            ..Call::default()
        };
        let said = |name, members, rank, calls| GroupRecord {
            group: Group { name, members },
            rank,
            progress: Progress {
                calls,
                ..Progress::default()
            },
        };
        vec![
            said(
                "world".to_owned(),
                (0..stages * replicas).collect(),
                rank,
                vec![],
            ),
            said(
                format!("p{replica}"),
                (0..stages).map(|it| replica * stages + it).collect(),
                stage,
                peers.map(send).collect(),
            ),
            said(
                format!("d{stage}"),
                (0..replicas).map(|it| it * stages + stage).collect(),
                replica,
                vec![],
            ),
        ]
    };
    let parts = |rank| {
        Part::of(rank, record(rank))
            .into_iter()
            .map(move |part| (part, RankSet::of(rank)))
    };
    (0..stages * replicas).flat_map(parts).collect()
}

#[test]
fn unequal_stages_are_compared_with_their_like() {
    let records = pipelines(4, 3);
    for seed in 0..SEEDS {
        let mut ranks: Vec<_> = (0..12)
            .map(|rank| scaled([0.5, 0.7, 1.0, 0.6][rank % 4]))
            .collect();
        assert_eq!(slow(seed, &ranks, &records), None, "seed {seed}");
        ranks[6] = scaled(1.2);
        assert_eq!(
            slow(seed, &ranks, &records).map(|it| it.ranks),
            Some(RankSet::of(6)),
            "seed {seed}"
        );
    }
}

#[test]
fn with_no_record_stages_are_told_apart_by_their_code() {
    let stage = |rank: usize, by: f64| {
        vec![
            [
                ("main embed", Activity::Work, 50.0),
                ("main head", Activity::Work, 100.0 * by),
            ][rank % 2],
        ]
    };
    for seed in 0..SEEDS {
        let mut ranks: Vec<_> = (0..4).map(|rank| stage(rank, 1.0)).collect();
        assert_eq!(slow(seed, &ranks, &Records::default()), None, "seed {seed}");
        ranks[3] = stage(3, 1.2);
        assert_eq!(
            slow(seed, &ranks, &Records::default()).map(|it| it.ranks),
            Some(RankSet::of(3)),
            "seed {seed}"
        );
    }
}

#[test]
fn a_job_that_does_not_advance_has_no_finding() {
    let mut samples = sample(0, &[usual(), scaled(2.0)]);
    samples
        .profiles
        .iter_mut()
        .for_each(|it| (it.steps, it.collectives) = (0, 0));
    assert_eq!(find(&samples, &Records::default()), None);
}

#[test]
fn the_summary_says_who_where_and_at_what_cost() {
    let slow = Slow {
        ranks: RankSet::of(3),
        slowest: 3,
        activity: Activity::Data,
        stack: vec!["main", "train.py:27\nin load"],
        cost: 0.25,
        step: Some(Duration::from_millis(120)),
    };
    assert_eq!(
        slow.summary(|stack| stack.last().map(|it| it.to_string())),
        "the others wait for rank 3: it waits for data longer than its peers at train.py:27\\nin load, \
         which costs 25% of each step (30.0 of 120.0 ms)"
    );
}
