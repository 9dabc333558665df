//! The design's rules, one by one, and jobs of 16,384 ranks.

mod interpreter;
mod random;

use super::{Finding, Job, Kind, find};
use crate::calls::{
    Call, CallState, Doubt, Group, GroupRecord, Operation, Part, Progress, Record, Records,
};
use crate::lifeline::RankSet;
use Operation::*;

fn merge(records: impl IntoIterator<Item = (u32, Record)>) -> Records {
    let parts = |(rank, record)| {
        Part::of(rank, record)
            .into_iter()
            .map(move |part| (part, RankSet::of(rank)))
    };
    records.into_iter().flat_map(parts).collect()
}

fn blocked(operation: Operation, number: u64, peer: Option<u32>) -> Call {
    Call {
        operation,
        number,
        peer,
        state: CallState::Blocked,
        ..Call::default()
    }
}

fn done(operation: Operation, number: u64, peer: Option<u32>) -> Call {
    Call {
        state: CallState::Done,
        ..blocked(operation, number, peer)
    }
}

fn said(
    name: &str,
    members: impl Iterator<Item = u32>,
    rank: u32,
    calls: Vec<Call>,
) -> GroupRecord {
    let collectives = calls.iter().filter(|call| call.operation.is_collective());
    let entered = collectives.map(|call| call.number).max().unwrap_or(0);
    GroupRecord {
        group: Group {
            name: name.to_owned(),
            members: members.collect(),
        },
        rank,
        progress: Progress {
            entered,
            calls,
            ..Progress::default()
        },
    }
}

/// One group, with each rank's calls on it.
fn world<const N: usize>(calls: [Vec<Call>; N]) -> Vec<Record> {
    (0..)
        .zip(calls)
        .map(|(rank, calls)| vec![said("world", 0..N as u32, rank, calls)])
        .collect()
}

fn job(world_size: usize) -> Job {
    Job {
        world_size: world_size as u32,
        ..Job::default()
    }
}

fn seen_twice(records: Vec<Record>) -> Finding {
    let (job, records) = (job(records.len()), merge((0..).zip(records)));
    find(&job, &records, Some(&records)).unwrap()
}

fn summary(finding: &Finding) -> String {
    finding.summary(|rank| Some(format!("train.py:2{rank} in load")))
}

fn ring() -> Vec<Record> {
    world([1, 2, 0].map(|peer| vec![blocked(Receive, 1, Some(peer))]))
}

#[test]
fn an_absent_rank_is_named_with_its_line_or_as_finished() {
    let waits = || vec![blocked(AllReduce, 86, None)];
    let mut records = world([waits(), vec![done(AllReduce, 85, None)], waits(), waits()]);
    let text = "ranks 0, 2-3 wait in all_reduce 86 for rank 1";
    assert_eq!(
        summary(&seen_twice(records.clone())),
        format!("{text}, at train.py:21 in load")
    );

    records[1].clear();
    let (job, records) = (
        Job {
            finished: RankSet::of(1),
            ..job(4)
        },
        merge((0..).zip(records)),
    );
    let found = find(&job, &records, None).unwrap();
    assert_eq!(
        (summary(&found), found.is_proven),
        (format!("{text}, which has finished"), false)
    );
}

#[test]
fn a_mismatch_names_the_minority_and_is_proven_once_all_have_entered() {
    let call = |bytes, site: Option<&str>| {
        let (datatype, site) = (Some("float32".into()), site.map(Into::into));
        vec![Call {
            bytes,
            datatype,
            site,
            ..blocked(AllReduce, 7, None)
        }]
    };
    let [usual, odd] = [call(Some(16), None), call(Some(8), Some("a\x1b.py:3"))];
    let found = seen_twice(world([
        usual.clone(),
        odd.clone(),
        usual.clone(),
        call(None, None),
    ]));
    assert_eq!((&found.ranks, found.is_proven), (&RankSet::of(1), true));
    assert_eq!(
        summary(&found),
        "collective 7 of group world differs: rank 1 called all_reduce (8 bytes, float32) at a\\u{1b}.py:3; \
         ranks 0, 2 called all_reduce (16 bytes, float32) at train.py:20 in load"
    );
    let early = seen_twice(world([usual.clone(), odd, vec![]]));
    assert_eq!(
        (early.kind, early.doubts),
        (Kind::Mismatch, Doubt::NotAllEntered.into())
    );
    assert_eq!((early.ranks, early.is_proven), (RankSet::all(2), false));
    assert_eq!(
        seen_twice(world([usual, call(None, None)])).kind,
        Kind::Engine
    );
}

#[test]
fn a_ring_of_receives_is_proven_unless_anything_could_break_it() {
    let found = seen_twice(ring());
    assert!(found.is_proven && found.ranks == RankSet::all(3));
    let start = "the waits form a cycle: rank 0 waits in receive from rank 1 of group world at train.py:20 in load; rank 1";
    assert!(summary(&found).starts_with(start), "{}", summary(&found));

    let spoilt = |doubt: Doubt, change: &dyn Fn(&mut Progress)| {
        let mut records = ring();
        change(&mut records[1][0].progress);
        let found = seen_twice(records);
        assert_eq!(
            (found.kind, found.is_proven, found.doubts),
            (Kind::Deadlock, false, doubt.into())
        );
    };
    for doubt in [
        Doubt::Incomplete,
        Doubt::OtherThread,
        Doubt::ShortTimeout,
        Doubt::Uncounted,
    ] {
        spoilt(doubt, &|it| it.doubts |= doubt);
    }
    for doubt in [Doubt::NotWaitedFor, Doubt::AnyRequest, Doubt::OwnLimit] {
        spoilt(doubt, &|it| it.calls[0].doubts |= doubt);
    }
    spoilt(Doubt::AnySource, &|it| it.calls[0].peer = None);
    spoilt(Doubt::SendPending, &|it| {
        it.calls.push(done(Send, 1, Some(0)))
    });
    let pending = Call {
        state: CallState::Pending,
        ..done(Send, 1, Some(2))
    };
    spoilt(Doubt::SendPending, &|it| it.calls.push(pending.clone()));
    // More receives have ended than sends were recorded.
    spoilt(Doubt::Incomplete, &|it| it.calls[0].number = 2);
}

#[test]
fn a_proof_needs_two_equal_snapshots() {
    let now = merge((0..).zip(ring()));
    assert_eq!(
        find(&job(3), &now, None).unwrap().doubts,
        Doubt::SeenOnce.into()
    );
    let mut before = ring();
    before[1][0].progress.calls.clear();
    let found = find(&job(3), &now, Some(&merge((0..).zip(before)))).unwrap();
    assert_eq!((found.kind, found.ranks), (Kind::Absent, RankSet::of(1)));
}

#[test]
fn a_broadcast_that_waits_for_its_root_is_no_cycle() {
    let found = seen_twice(world([
        vec![],
        vec![blocked(Broadcast, 1, Some(0))],
        vec![blocked(Receive, 1, Some(1))],
    ]));
    assert_eq!((found.kind, found.ranks), (Kind::Absent, RankSet::of(0)));
}

#[test]
fn a_long_transfer_is_the_engines() {
    let found = seen_twice(world([
        vec![blocked(Send, 1, Some(1))],
        vec![blocked(Receive, 1, Some(0))],
        vec![blocked(Barrier, 1, None)],
    ]));
    assert_eq!((found.kind, found.ranks), (Kind::Engine, RankSet::all(2)));
}

/// Rank 0's record lacks a barrier, and both are in one long all-reduce.
#[test]
fn counts_that_have_slipped_prove_nothing() {
    let ahead = vec![
        done(Barrier, 1, None),
        done(Scan, 2, None),
        blocked(AllReduce, 3, None),
    ];
    let found = seen_twice(world([
        vec![done(Scan, 1, None), blocked(AllReduce, 2, None)],
        ahead,
    ]));
    assert_eq!(
        (found.is_proven, found.doubts),
        (false, Doubt::Incomplete.into())
    );
}

#[test]
fn a_bystander_that_may_give_up_spoils_the_proof() {
    let calls = [
        blocked(Barrier, 1, None),
        blocked(Receive, 1, Some(0)),
        blocked(Barrier, 1, None),
    ];
    let mut records = world(calls.map(|call| vec![call]));
    assert!(seen_twice(records.clone()).is_proven);
    records[2][0].progress.calls[0].doubts |= Doubt::OwnLimit;
    assert!(!seen_twice(records).is_proven);
}

/// 8 tensor, 8 pipeline and 256 data parallel ranks. Its tensor group waits for the culprit, the later
/// stages of its pipeline for those, and everyone else for all of them.
#[test]
fn one_of_16384_ranks_is_named_from_a_small_answer() {
    const CULPRIT: u32 = 9001;
    let record = |rank: u32| {
        let (tensor, stage, replica) = (rank % 8, rank / 8 % 8, rank / 64);
        let history = |last| {
            (last - 7..=last)
                .map(|number| done(AllReduce, number, None))
                .collect::<Vec<_>>()
        };
        let (mut on_tensor, mut on_pipeline, mut on_data) = (history(900), Vec::new(), history(90));
        match (replica == CULPRIT / 64, stage.cmp(&(CULPRIT / 8 % 8))) {
            _ if rank == CULPRIT => {}
            (true, std::cmp::Ordering::Equal) => on_tensor.push(blocked(AllReduce, 901, None)),
            (true, std::cmp::Ordering::Greater) => {
                on_pipeline.push(blocked(Receive, 1, Some(stage - 1)))
            }
            (true, _) => on_pipeline.push(blocked(Receive, 1, Some(stage + 1))),
            _ => on_data.push(blocked(AllReduce, 91, None)),
        }
        let line =
            |first: u32, stride: u32, count: u32| (0..count).map(move |it| first + it * stride);
        vec![
            said("0", 0..16384, rank, history(8)),
            said(
                &format!("t{}", rank / 8),
                line(rank - tensor, 1, 8),
                tensor,
                on_tensor,
            ),
            said(
                &format!("p{}", replica * 8 + tensor),
                line(rank - stage * 8, 8, 8),
                stage,
                on_pipeline,
            ),
            said(
                &format!("d{}", rank % 64),
                line(rank % 64, 64, 256),
                replica,
                on_data,
            ),
        ]
    };
    let records = merge((0..16384).map(|rank| (rank, record(rank))));
    let bytes = postcard::to_stdvec(&records.parts().collect::<Vec<_>>())
        .unwrap()
        .len();
    let start = std::time::Instant::now();
    let found = find(&job(16384), &records, Some(&records)).unwrap();
    println!("{bytes} bytes, {:?}: {}", start.elapsed(), summary(&found));
    assert_eq!(
        (found.kind, found.ranks, found.waiting.len()),
        (Kind::Absent, RankSet::of(CULPRIT), 16383)
    );
    assert!(bytes < 300_000, "{bytes}");
}

#[test]
fn a_ring_of_16384_ranks_is_two_parts_and_one_line() {
    let record = |rank| {
        vec![said(
            "0",
            0..16384,
            rank,
            vec![blocked(Receive, 1, Some((rank + 1) % 16384))],
        )]
    };
    let records = merge((0..16384).map(|rank| (rank, record(rank))));
    assert_eq!(records.parts().count(), 2);
    let found = find(&job(16384), &records, Some(&records)).unwrap();
    assert!(found.is_proven && found.ranks == RankSet::all(16384));
    assert!(summary(&found).ends_with("; and 16380 more"));
}
