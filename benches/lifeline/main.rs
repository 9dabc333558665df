//! How long a notice takes to reach every rank, with the real lifeline on loopback, a thread a rank.
//!
//! Arguments: the repeats, then the world sizes. It prints one JSON line for each figure. With
//! `simulated` among them, it gives the figures of `simulated.rs` instead.

mod simulated;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use unhang::Deadline;
use unhang::lifeline::{
    Card, Cause, Fact, Lifeline, NetworkOptions, News, Poll, RankSet, Replicas, Waker,
};

const PATIENCE: Duration = Duration::from_secs(60);

struct Job {
    cards: Vec<Card>,
    /// Wakes the last rank, which is as far from the root as any, to fail.
    trigger: Waker,
    /// Is never reset, so it wakes every rank.
    end: Waker,
    has_failed: AtomicBool,
    is_over: AtomicBool,
}

fn cause(rank: u32) -> Cause {
    let fields = serde_json::json!({
        "is_symptom": false, "time_us": 1, "rank": rank, "reporter": rank, "kind": "error", "host": "here",
        "message": "out of memory", "traceback": "  a frame of a traceback\n".repeat(80),
    });
    serde_json::from_value(fields).expect("a cause")
}

/// Reports once when all have joined, and once when it hears the cause.
fn run_rank(
    job: &Job,
    mut lifeline: Lifeline,
    mut replicas: Replicas,
    milestones: &Sender<Instant>,
) {
    let (rank, world_size) = (lifeline.card().rank, lifeline.card().world_size);
    let (mut poll, mut is_whole) = (Poll::default(), false);
    while !job.is_over.load(SeqCst) {
        for news in lifeline.advance(&poll, &mut replicas) {
            if let News::Wanted(ranks) = news {
                ranks
                    .iter()
                    .for_each(|&rank| lifeline.learn(job.cards[rank as usize].clone()));
            }
        }
        if rank == world_size - 1 && job.has_failed.load(SeqCst) {
            job.trigger.reset();
            replicas.own_mut().post(Fact::Cause(cause(rank)));
        }
        let is_whole_now =
            replicas.own().joined().covers(world_size) && !std::mem::replace(&mut is_whole, true);
        let hears_now = replicas.own().cause().is_some() && !replicas.own().heard().contains(rank);
        if hears_now {
            assert_eq!(replicas.own().cause(), Some(&cause(world_size - 1)));
            replicas.own_mut().post(Fact::Heard(RankSet::of(rank)));
        }
        if is_whole_now || hears_now {
            milestones
                .send(Instant::now())
                .expect("the main thread listens");
        }
        lifeline.send(&mut replicas);
        poll.clear();
        poll.watch(job.end.fd(), false);
        if rank == world_size - 1 {
            poll.watch(job.trigger.fd(), false);
        }
        let until = lifeline.watch(&mut poll);
        poll.wait(until.map_or(Deadline::Never, Deadline::At));
    }
}

fn notice_time(world_size: u32) -> Duration {
    let open = |rank| {
        let mut replicas = Replicas::default();
        (
            Lifeline::open(rank, world_size, &NetworkOptions::default(), &mut replicas)
                .expect("a port; raise ulimit -n"),
            replicas,
        )
    };
    let ranks: Vec<_> = (0..world_size).map(open).collect();
    let cards = ranks
        .iter()
        .map(|(lifeline, _)| lifeline.card().clone())
        .collect();
    let [trigger, end] = [(); 2].map(|()| Waker::new().expect("a descriptor"));
    let job = &Job {
        cards,
        trigger,
        end,
        has_failed: false.into(),
        is_over: false.into(),
    };
    let (sender, milestones) = channel();
    let last_milestone = || {
        (0..world_size)
            .map(|_| milestones.recv_timeout(PATIENCE).ok())
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .max()
    };
    std::thread::scope(|threads| {
        for (lifeline, replicas) in ranks {
            let sender = sender.clone();
            threads.spawn(move || run_rank(job, lifeline, replicas, &sender));
        }
        let taken = last_milestone().and_then(|_| {
            std::thread::sleep(Duration::from_millis(200));
            let start = Instant::now();
            job.has_failed.store(true, SeqCst);
            job.trigger.wake();
            Some(last_milestone()? - start)
        });
        job.is_over.store(true, SeqCst);
        job.end.wake();
        taken.expect("every rank joins, and hears")
    })
}

fn main() {
    let mut numbers = std::env::args()
        .skip(1)
        .filter_map(|word| word.parse::<u32>().ok());
    let repeats = numbers.next().unwrap_or(1);
    let is_simulated = std::env::args().any(|word| word == "simulated");
    for world_size in numbers {
        let measure = |seed| {
            if is_simulated {
                return simulated::figures(seed, world_size);
            }
            let work = format!("A notice reaches {world_size} ranks on loopback");
            vec![(work, "ms", notice_time(world_size).as_secs_f64() * 1e3)]
        };
        let runs: Vec<_> = (0..repeats.into()).map(measure).collect();
        for (index, (work, unit, _)) in runs.first().into_iter().flatten().enumerate() {
            let values: Vec<_> = runs.iter().map(|figures| figures[index].2).collect();
            println!(
                "{}",
                serde_json::json!({"work": work, "subject": "unhang", "unit": unit, "values": values, "cpu": null})
            );
        }
    }
}
