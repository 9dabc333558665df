//! Holds the wire format to its committed record, so that ranks of different releases understand
//! each other. A new frame needs a sample here, and its line added to the record.

use super::*;

fn card() -> Card {
    let (token, answer) = (Secret([1, 2]), Secret([3, 4]));
    let addresses = ["192.0.2.1", "2001:db8::1"]
        .map(|address| address.parse().unwrap())
        .to_vec();
    Card {
        rank: 5,
        world_size: 300,
        generation: 6,
        token,
        answer,
        host: "node7".into(),
        network: Some("boot/8".into()),
        port: 20_000,
        addresses,
        protocol: 0,
    }
}

fn words(sender: Sender) -> LastWords {
    LastWords {
        signal: 7,
        sender: Some(sender),
        address: Some(1),
        is_stack_overflow: true,
        is_watchdog: false,
        thread: Some("t".into()),
        python: Some(Place {
            function: "f".into(),
            file: Some("p".into()),
            line: Some(2),
            module: Some("m".into()),
        }),
        native: None,
        complaint: Some("c".into()),
        mapped_file: Some(MappedFile {
            path: "d".into(),
            offset: 3,
            size: Some(4),
            full_mount: Some("s".into()),
        }),
        stack: "k".into(),
        step: Some(5),
        collectives: Some(6),
    }
}

fn memory() -> Memory {
    Memory {
        cgroup: Some("g".into()),
        limit: Some(1),
        used: Some(2),
        resident: Some(3),
    }
}

fn counts() -> KillCounts {
    KillCounts {
        boot: "b".into(),
        on_host: Some(4),
        in_cgroup: Some(("g".into(), 5, 6)),
        pressure: Some(memory()),
    }
}

fn samples() -> Vec<(String, Frame)> {
    let ranks = || RankSet::from(vec![(0, 2), (200, 300)]);
    let position = || Position {
        rank: 1,
        host: "h".into(),
        step: 2,
        collectives: Some(3),
        label: "eval".into(),
        is_protected: true,
        is_finished: false,
        idle_ms: 4,
    };
    let stop = |verdict| {
        Fact::Stop(StopRound {
            number: 1,
            answered: ranks(),
            highest: 2,
            verdict: Some(verdict),
        })
    };
    let cause = |kind| {
        let (host, message, traceback) = ("h".into(), "m".into(), "t".into());
        Fact::Cause(Cause {
            is_symptom: true,
            time_us: 9,
            rank: 2,
            reporter: 3,
            kind,
            host,
            step: Some(4),
            collectives: None,
            message,
            traceback,
        })
    };
    let obituary = |death| {
        let Fact::Cause(cause) = cause(CauseKind::Lost) else {
            unreachable!()
        };
        Frame::Fact(Fact::Obituary(Obituary::new(
            &cause,
            Some("w".into()),
            death,
        )))
    };
    let signalled = |sender| obituary(Death::Signal(Box::new(words(sender))));
    let introduction = |purpose| {
        let caller = Introduction {
            card: card(),
            protocol: 1,
            purpose,
            is_rejoining: true,
            run: Some(Secret([5, 6])),
            needs_same_run: false,
        };
        Frame::Introduction([9; 32], caller)
    };
    let mut samples: Vec<_> = [
        (
            "hello",
            Frame::Hello {
                token: Secret([7, 8]),
                card: card(),
                is_rejoining: true,
            },
        ),
        (
            "welcome",
            Frame::Welcome {
                answer: Secret([3, 4]),
            },
        ),
        (
            "refusal",
            Frame::Refusal {
                answer: Secret([3, 4]),
                why: "no".into(),
            },
        ),
        ("confirm", Frame::Confirm),
        ("goodbye", Frame::Goodbye),
        ("cards", Frame::Cards(vec![card()])),
        (
            "survey",
            Frame::Survey {
                origin: 1,
                number: 2,
            },
        ),
        (
            "positions",
            Frame::Positions {
                origin: 1,
                number: 2,
                positions: vec![position()],
            },
        ),
        ("show-stacks", Frame::ShowStacks(ranks())),
        ("conflict", Frame::Fact(Fact::Conflict("why".into()))),
        ("finisher", Frame::Fact(Fact::Finisher(9, position()))),
        (
            "holds",
            Frame::Fact(Fact::Holds(Holds {
                counts: vec![(3, ranks())],
                longest_ms: 600,
            })),
        ),
        ("go-on", Frame::Fact(stop(Verdict::GoOn))),
        ("stop-at", Frame::Fact(stop(Verdict::StopAt(3)))),
        ("joined", Frame::Fact(Fact::Joined(ranks()))),
        ("finished", Frame::Fact(Fact::Finished(ranks()))),
        ("heard", Frame::Fact(Fact::Heard(ranks()))),
        ("told", Frame::Fact(Fact::Told(ranks()))),
        ("gone", Frame::Fact(Fact::Gone(ranks()))),
        ("lost", Frame::Fact(Fact::Lost(ranks()))),
        (
            "bulletin",
            Frame::Fact(Fact::Bulletin(Bulletin::new(1, 2, "b"))),
        ),
        ("signalled", Frame::Fact(Fact::Signalled(ranks()))),
        (
            "departures",
            Frame::Fact(Fact::Departures(vec![Departure {
                group: "g".into(),
                entered: 7,
                position: position(),
            }])),
        ),
        (
            "hold-limits",
            Frame::Fact(Fact::HoldLimits(vec![(
                HoldLimit { count: 3, ms: 600 },
                ranks(),
            )])),
        ),
        ("challenge", Frame::Challenge(Secret([5, 6]))),
        ("response", Frame::Response(Secret([5, 6]), [9; 32])),
        ("to-attach", introduction(Purpose::Attach)),
        ("to-adopt", introduction(Purpose::Adopt)),
        ("to-witness", introduction(Purpose::Witness)),
        ("to-bridge", introduction(Purpose::Bridge)),
        ("peers", Frame::Peers(vec![(card(), 1)])),
        ("run", Frame::Run(Some(Secret([5, 6])))),
        ("fact-of", Frame::FactOf(2, Fact::Gone(ranks()))),
        ("subtree", Frame::Subtree(ranks())),
        (
            "last-words",
            Frame::LastWords(Some(Box::new(words(Sender::Kernel)))),
        ),
        ("no-last-words", Frame::LastWords(None)),
        ("kill-counts", Frame::KillCounts(counts())),
        ("died-silent", obituary(Death::Silent(Some(counts())))),
        ("died-not-for-memory", obituary(Death::NotForMemory)),
        ("died-out-of-memory", obituary(Death::OutOfMemory(memory()))),
        ("died-by-itself", signalled(Sender::Itself)),
        ("died-from-outside", signalled(Sender::Outside { user: 1 })),
        (
            "died-by-process",
            signalled(Sender::Process {
                pid: 1,
                user: 2,
                name: "n".into(),
                is_launcher: true,
            }),
        ),
        ("protected", Frame::Fact(Fact::Protected(ranks()))),
        ("alike", Frame::Fact(Fact::Alike(7, ranks()))),
        ("ping", Frame::Ping),
        ("pong", Frame::Pong),
        ("release", Frame::Release),
        (
            "query",
            Frame::Query {
                id: 1,
                round: 2,
                limit_ms: 3,
                question: b"q".into(),
                answered: ranks(),
            },
        ),
        (
            "answers",
            Frame::Answers {
                id: 1,
                items: vec![(b"a".into(), ranks())],
                answered: ranks(),
                cut: RankSet::of(1),
            },
        ),
    ]
    .map(|(name, frame)| (name.to_owned(), frame))
    .into();
    use CauseKind::*;
    let kinds = [
        Error,
        Engine,
        Lost,
        Unreachable,
        Stall,
        Uneven,
        Teardown,
        Mismatch,
        Deadlock,
        Orphaned,
    ];
    samples.extend(kinds.map(|kind| {
        (
            format!("cause-{}", serde_json::json!(kind).as_str().unwrap()),
            Frame::Fact(cause(kind)),
        )
    }));
    samples
}

#[test]
fn every_recorded_frame_is_still_written_and_read() {
    let mut today = Vec::new();
    for card in [
        card(),
        Card {
            protocol: 1,
            ..card()
        },
    ] {
        today.push(format!("card {}", card.to_text()));
        assert_eq!(Card::parse(card.to_text().as_bytes()), Some(card));
    }
    for (name, frame) in samples() {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        assert_eq!(
            Frame::decode(&bytes, FRAME_LIMIT),
            Ok(Some((frame, bytes.len())))
        );
        today.push(
            bytes
                .iter()
                .fold(format!("{name} "), |line, byte| format!("{line}{byte:02x}")),
        );
    }
    let record = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/interfaces/lifeline.txt"
    ))
    .unwrap();
    today.iter().for_each(|line| {
        assert!(
            record.lines().any(|kept| kept == line),
            "not recorded: {line}\ntoday's format is\n{}",
            today.join("\n")
        );
    });
    for line in record.lines() {
        assert!(
            today.iter().any(|now| now == line),
            "changed or removed: {line}\ntoday's format is\n{}",
            today.join("\n")
        );
    }
}
