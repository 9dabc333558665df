//! Seeded random programs against the interpreter. `TEST_PROGRAMS` sets how many.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::interpreter::{Action, Instruction, Machine, Program};
use super::merge;
use crate::calls::{Doubt, Entry, Operation, Records};
use crate::diagnose::waits::{Finding, Job, Kind, find};

const MIRAGE: &str = "ended well, though one snapshot alone gave a proof";

const COLLECTIVES: [Operation; 10] = {
    use Operation::*;
    [
        Barrier, AllReduce, AllReduce, AllGather, AllToAll, Broadcast, Scatter, Reduce, Gather,
        Scan,
    ]
};

/// A program that is correct in one global order, and then has a few faults put into it.
fn program(random: &mut Rng) -> Program {
    let world_size = random.u32(2..=6);
    let mut groups = vec![(0..world_size).collect::<Vec<_>>()];
    for _ in 0..random.usize(0..4) {
        let mut members = groups[0].clone();
        random.shuffle(&mut members);
        members.truncate(random.usize(2..=members.len()));
        groups.push(members);
    }
    let mut threads: Vec<_> = (0..world_size).map(|rank| (rank, Vec::new())).collect();
    // Most programs lack most features, or a doubt would spoil nearly every proof.
    let [
        has_messages,
        has_async,
        has_wildcards,
        has_limits,
        has_thread,
    ] = [2, 3, 4, 8, 8].map(|odds| random.u32(0..odds) == 0);
    if has_thread {
        threads.push((random.u32(0..world_size), Vec::new()));
    }
    for _ in 0..random.usize(1..14) {
        let group = random.usize(0..groups.len());
        let actions = match has_messages && random.bool() {
            true => message(random, groups[group].len() as u32, has_wildcards),
            false => collective(random, groups[group].len() as u32),
        };
        for (member, mut entry) in actions {
            if has_limits && random.u32(0..6) == 0 {
                entry.doubts |= Doubt::OwnLimit;
            }
            let rank = groups[group][member as usize];
            let mut own = threads.iter_mut().filter(|it| it.0 == rank);
            let is_second = !entry.operation.is_collective() && random.bool();
            let code = &mut if is_second {
                own.next_back()
            } else {
                own.next()
            }
            .unwrap()
            .1;
            let action = Action {
                group,
                entry,
                is_eager: random.bool(),
            };
            match if has_async { random.u32(0..8) } else { 7 } {
                0..=2 => code.push(Instruction::Start(action)),
                3 => code.extend([Instruction::Start(action), Instruction::WaitAll]),
                4 => code.extend([Instruction::Start(action), Instruction::WaitAny]),
                _ => code.push(Instruction::Call(action)),
            }
        }
    }
    for _ in 0..random.usize(0..3) {
        let thread = random.usize(0..threads.len());
        spoil(random, &mut threads[thread].1);
    }
    threads
        .iter_mut()
        .for_each(|it| it.1.push(Instruction::WaitAll));
    Program {
        world_size,
        groups,
        threads,
    }
}

fn message(random: &mut Rng, size: u32, has_wildcards: bool) -> Vec<(u32, Entry)> {
    let from = random.u32(0..size);
    let (to, tag) = ((from + random.u32(1..size)) % size, random.u32(0..2));
    let end = |operation, peer, tag, bytes| Entry {
        operation,
        peer,
        tag,
        bytes,
        ..Entry::default()
    };
    let mut exact = |value| Some(value).filter(|_| !has_wildcards || random.bool());
    // A receive's buffer may be larger than the message.
    let receive = end(Operation::Receive, exact(from), exact(tag), 64);
    vec![
        (from, end(Operation::Send, Some(to), Some(tag), 8)),
        (to, receive),
    ]
}

fn collective(random: &mut Rng, size: u32) -> Vec<(u32, Entry)> {
    let operation = random.choice(COLLECTIVES).unwrap();
    let mut entry = Entry {
        operation,
        peer: operation.has_peer().then(|| random.u32(0..size)),
        bytes: 8 << random.u32(0..2),
        ..Entry::default()
    };
    entry.datatype[0] = b'f';
    let is_ragged = random.u32(0..6) == 0;
    if is_ragged && operation == Operation::AllToAll {
        entry.doubts |= Doubt::MayNotWait;
    }
    let bytes = |member| {
        if is_ragged && member > 0 {
            0
        } else {
            entry.bytes
        }
    };
    (0..size)
        .map(|member| {
            (
                member,
                Entry {
                    bytes: bytes(member),
                    ..entry
                },
            )
        })
        .collect()
}

fn spoil(random: &mut Rng, code: &mut Vec<Instruction>) {
    let Some(at) = random.choice(0..code.len()) else {
        return;
    };
    match (random.u32(0..8), &mut code[at]) {
        (0, _) => _ = code.remove(at),
        (fault @ 1..=3, Instruction::Call(Action { entry, .. })) => match fault {
            _ if !entry.operation.is_collective() => entry.tag = Some(2),
            1 => entry.bytes += 4,
            2 => entry.datatype[0] = b'i',
            _ => entry.peer = entry.peer.map(|root| u32::from(root == 0)),
        },
        _ => {
            let other = random.usize(0..code.len());
            code.swap(at, other);
        }
    }
}

/// Reads the ranks in any order, and each one's groups one by one, while the program runs on.
fn read(
    machine: &mut Machine,
    program: &Program,
    random: &mut Rng,
    pace: u32,
    silent: Option<u32>,
) -> Records {
    let ranks = (0..program.world_size).filter(|&rank| Some(rank) != silent);
    let mut records: BTreeMap<_, _> = ranks.map(|rank| (rank, (0, Vec::new()))).collect();
    let mut turns: Vec<u32> = records
        .keys()
        .flat_map(|&rank| vec![rank; program.groups.len()])
        .collect();
    random.shuffle(&mut turns);
    let is_lazy = random.bool();
    for rank in turns {
        for _ in 0..random.u32(0..=pace) {
            machine.step(random, is_lazy);
        }
        let (group, record) = records.get_mut(&rank).unwrap();
        record.extend(machine.record(*group, rank));
        *group += 1;
    }
    merge(
        records
            .into_iter()
            .map(|(rank, (_, record))| (rank, record)),
    )
}

fn job(machine: &Machine, world_size: u32) -> Job {
    let finished = (0..world_size)
        .filter(|&rank| machine.has_finished(rank))
        .collect();
    Job {
        world_size,
        finished,
    }
}

fn check(seed: u64, tally: &mut BTreeMap<String, u64>) {
    let mut count = |what: &str| *tally.entry(what.to_owned()).or_default() += 1;
    let random = &mut Rng::with_seed(seed);
    let program = program(random);
    let (size, mut machine) = (program.world_size, Machine::new(&program));
    let silent = (random.u32(0..8) == 0).then(|| random.u32(0..size));
    let (mut proofs, mut mirages) = (Vec::<(Finding, Vec<_>)>::new(), 0);
    loop {
        let is_lazy = random.bool();
        let is_running = (0..random.u32(1..16)).all(|_| machine.step(random, is_lazy));
        let [before, now] = [(); 2].map(|()| {
            let pace = random.choice([0, 0, 1, 4]).unwrap();
            read(&mut machine, &program, random, pace, silent)
        });
        let job = job(&machine, size);
        if let Some(proof) = find(&job, &now, Some(&before)).filter(|it| it.is_proven) {
            let places = (0..size).map(|rank| machine.place(rank)).collect();
            proofs.push((proof, places));
        }
        mirages += u64::from(find(&job, &now, Some(&now)).is_some_and(|it| it.is_proven));
        if !is_running {
            break;
        }
    }

    let job = job(&machine, size);
    let end = read(&mut machine, &program, random, 0, None);
    let found = find(&job, &end, Some(&end));
    let context = || {
        format!(
            "seed {seed}: {:?}\n{found:?}\n{program:?}",
            found.as_ref().map(|it| it.summary(|_| None))
        )
    };
    for (proof, places) in &proofs {
        let side = &proof.sides[0];
        let is_true = match proof.kind {
            Kind::Mismatch => machine.is_mismatched(side.group.parse().unwrap(), side.call.number),
            _ => (proof.ranks.iter())
                .all(|it| machine.place(it) == places[it as usize] && !machine.has_finished(it)),
        };
        assert!(is_true, "a false proof, {proof:?}, {}", context());
    }
    if job.finished.covers(size) {
        assert!(found.is_none(), "{}", context());
        count(match (proofs.len(), mirages) {
            // Here a call that needs nobody can take for ever, as when each rank is its own root.
            (1.., _) => "ended, with all ranks held up in a true mismatch",
            (0, 1..) => MIRAGE,
            (0, 0) => "ended well",
        });
        return;
    }
    let is_found = found.as_ref().is_some_and(|it| match it.kind {
        Kind::Absent => it.finished == it.ranks,
        kind => kind != Kind::Engine,
    });
    assert!(is_found, "a hang was missed, {}", context());
    let Finding {
        kind, is_proven, ..
    } = found.unwrap();
    count(&format!(
        "{kind:?}{}",
        if is_proven { ", proven" } else { "" }
    ));
}

#[test]
fn no_proof_is_false_and_every_hang_is_found() {
    let programs = std::env::var("TEST_PROGRAMS").map_or(1000, |it| it.parse().unwrap());
    let mut tally = BTreeMap::new();
    (0..programs).for_each(|seed| check(seed, &mut tally));
    println!("{tally:#?}");
    assert!(
        tally.contains_key(MIRAGE),
        "no program needed the second snapshot"
    );
    for outcome in [
        "ended well",
        "Absent",
        "Deadlock",
        "Deadlock, proven",
        "Mismatch",
        "Mismatch, proven",
    ] {
        assert!(
            tally.get(outcome).is_some_and(|&it| it > programs / 200),
            "too few: {outcome}"
        );
    }
}
