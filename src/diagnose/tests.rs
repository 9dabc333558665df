//! The three forms, on answers made by hand.

use std::time::Duration;

use serde_json::Value;

use super::{Absence, Evidence, Item, Kind, Progress, Silence, Status};
use crate::inspect::{
    Cut, Frame, Gap, Language, Snapshot, Stack, Stage, State, SystemCall, Thread,
};
use crate::lifeline::RankSet;
use crate::registry::dead_threads::DeadThread;

fn thread(frames: &[(&str, u32, &str)]) -> Thread {
    let frame = |&(file, line, function): &(&str, u32, &str)| Frame {
        file: Some(file.into()),
        line: Some(line),
        function: function.into(),
        module: None,
        language: Language::Python,
        is_library: file.starts_with("/lib"),
    };
    Thread {
        name: "MainThread".into(),
        is_main: true,
        state: State::Sleeping,
        stack: Stack {
            frames: frames.iter().map(frame).collect(),
            ..Stack::default()
        },
        ..Thread::default()
    }
}

fn items(threads: Vec<Thread>, process: Option<&str>) -> Vec<Item> {
    let snapshot = Snapshot {
        threads,
        ..Snapshot::default()
    };
    Item::of_process(snapshot, process)
}

fn job(world_size: u32, answer: impl Fn(u32) -> Option<(u64, Vec<Item>)>) -> Evidence {
    let own = |rank: u32| {
        let (step, mut items) = answer(rank)?;
        items.extend([
            Item::Host(format!("node{}", rank / 8)),
            Item::Program("train.py".into()),
            Item::idle(Duration::from_millis(41_000 + u64::from(rank % 900))),
            Item::Progress(Progress {
                step,
                ..Progress::default()
            }),
        ]);
        Some((items.into_iter()).map(move |item| (item.to_bytes(), RankSet::of(rank))))
    };
    let mut evidence = Evidence {
        world_size,
        ..Evidence::default()
    };
    evidence.add((0..world_size).filter_map(own).flatten());
    evidence
}

/// Rank `odd` waits for a stage, whose work is stuck in a worker's read.
fn starved(rank: u32, odd: u32) -> (u64, Vec<Item>) {
    let stage = Stage {
        id: rank.into(),
        kind: "prefetch".into(),
        name: "batches".into(),
    };
    if rank != odd {
        let waiting = thread(&[
            ("/lib/runpy.py", 1, "run"),
            ("/app/train.py", 93, "main"),
            ("/lib/log.py", 2, "wrapper"),
            ("/lib/tensor.py", 3, "backward"),
            ("/lib/graph.py", 4, "run_backward"),
        ]);
        return (900, items(vec![waiting], None));
    }
    let trainer = Thread {
        waits_for: Some(stage.clone()),
        ..thread(&[("/app/train.py", 88, "main")])
    };
    let producer = Thread {
        is_main: false,
        holds_gil: true,
        works_for: Some(stage),
        ..thread(&[("/lib/loader.py", 5, "fetch")])
    };
    let worker = Thread {
        sleeps_in: Some(SystemCall {
            name: "read".into(),
            file: Some("/data/shard-0417".into()),
        }),
        ..thread(&[("/app/data.py", 17, "__getitem__")])
    };
    let (own, child) = (vec![trainer, producer], vec![worker]);
    (
        899,
        [items(own, None), items(child, Some("worker 2"))].concat(),
    )
}

#[test]
fn the_verdict_comes_first_and_then_the_odd_rank() {
    let status = Status::new(job(512, |rank| Some(starved(rank, 131))));
    let expected = r#"train.py, 512 ranks on 64 hosts, step 900: stuck for 41 s
rank 131 waits for prefetch "batches" at train.py:88 in main, while ranks 0-130, 132-511 are elsewhere

rank 131 on node16            train.py:88 main   waits for prefetch "batches"; step 899
rank 131 on node16, worker 2  data.py:17 __getitem__   in read() of /data/shard-0417
rank 131 on node16, prefetch "batches"
                              loader.py:5 fetch   holds the GIL
ranks 0-130, 132-511          train.py:93 main > backward
"#;
    assert_eq!(status.to_text(false), expected);
}

#[test]
fn a_wait_for_a_stage_is_no_finding_if_all_wait_or_some_advance() {
    let all_wait = job(4, |rank| Some(starved(rank, rank)));
    let mut one_advances = job(4, |rank| Some(starved(rank, 1)));
    one_advances.advancing = RankSet::of(0);
    for evidence in [all_wait, one_advances] {
        assert_eq!(Status::new(evidence).finding().kind, Kind::Unknown);
    }
}

#[test]
fn a_finding_is_as_still_as_its_own_ranks() {
    let still_for = |culprit: Option<u64>| {
        let status = Status::new(job(16, |rank| {
            let (step, mut items) = starved(rank, 9);
            items.extend(if rank == 9 { culprit } else { Some(0) }.map(Item::Still));
            Some((step, items))
        }));
        assert_eq!(status.host_of(9), Some("node1"));
        status.still_for().as_secs()
    };
    assert_eq!([None, Some(7000), Some(99_000)].map(still_for), [0, 7, 41]);
}

#[test]
fn a_dead_thread_is_shown_under_its_rank() {
    let dead = Item::Dead(DeadThread {
        name: "reader".into(),
        error: "OSError: no\u{1b} shard".into(),
        place: Some("data.py:31 in read".into()),
    });
    let status = Status::new(job(3, |rank| {
        let (step, mut items) = starved(rank, 1);
        items.extend((rank == 1).then(|| dead.clone()));
        Some((step, items))
    }));
    let text = status.to_text(false);
    let row = text.lines().nth(4).unwrap();
    assert!(
        row.starts_with("rank 1, thread reader ") && !text.contains('\u{1b}'),
        "{text}"
    );
    assert!(
        row.contains("data.py:31 in read   died of OSError: no"),
        "{text}"
    );
    let json: Value = serde_json::from_str(&status.to_json()).unwrap();
    assert_eq!(json["dead_threads"][0]["ranks"], serde_json::json!([1]));
}

#[test]
fn thousands_of_ranks_in_many_places_fit_on_a_few_screens() {
    let answer = |rank| {
        let line = if rank < 1000 { rank } else { 7777 };
        Some((1, items(vec![thread(&[("/app/a.py", line, "f")])], None)))
    };
    let status = Status::new(job(4096, answer));
    let text = status.to_text(false);
    assert!(text.lines().count() < 50, "{text}");
    assert!(
        text.contains("a.py:7777 f") && text.ends_with("960 more places.\n"),
        "{text}"
    );
    assert!(status.to_svg(false).contains("937 more places"));
}

/// Whether `now` has all that `then` had.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            (then.iter()).all(|(key, then)| now.get(key).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn the_json_keeps_all_that_version_1_has() {
    let answer = |rank| {
        let (step, mut items) = Some(starved(rank, 1)).filter(|_| rank != 3)?;
        let mut deep = thread(&[("/app/a.c", 1, "outer"), ("/app/a.c", 2, "inner")]);
        (deep.is_main, deep.name) = (false, "é\"\u{1b}".into());
        deep.stack.cut = Some(Cut { at: 1, frames: 9 });
        for frame in &mut deep.stack.frames {
            (frame.language, frame.module) = (Language::Native, Some("/app/a.so".into()));
        }
        let snapshot = Snapshot {
            threads: vec![deep; 2],
            gaps: vec![Gap::Symbols("reading /app/b.so took too long".into())],
            ..Snapshot::default()
        };
        items.extend(Item::of_process(snapshot, None));
        Some((step, items))
    };
    let mut evidence = job(4, answer);
    evidence.absences.push(Absence {
        ranks: RankSet::of(3),
        why: Silence::Silent(Some("process 7 is stopped by a signal".into())),
    });
    let now: Value = serde_json::from_str(&Status::new(evidence).to_json()).unwrap();
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/status-1.json");
    let then = serde_json::from_slice(&std::fs::read(sample).unwrap()).unwrap();
    assert!(keeps(&now, &then), "{now:#}");
}
