//! How long a notice takes to reach every rank, with the real lifeline on loopback, a thread a rank.
//!
//! Arguments: the repeats, then the world sizes. It prints one JSON line for each size.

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
fn run_rank(job: &Job, mut lifeline: Lifeline, mut board: Replicas, milestones: &Sender<Instant>) {
    let (rank, world_size) = (lifeline.card().rank, lifeline.card().world_size);
    let (mut poll, mut is_whole) = (Poll::default(), false);
    while !job.is_over.load(SeqCst) {
        for news in lifeline.advance(&poll, &mut board) {
            if let News::Wanted(ranks) = news {
                ranks
                    .iter()
                    .for_each(|&rank| lifeline.learn(job.cards[rank as usize].clone()));
            }
        }
        if rank == world_size - 1 && job.has_failed.load(SeqCst) {
            job.trigger.reset();
            board.own_mut().post(Fact::Cause(cause(rank)));
        }
        let is_whole_now =
            board.own_mut().joined().covers(world_size) && !std::mem::replace(&mut is_whole, true);
        let hears_now =
            board.own_mut().cause().is_some() && !board.own_mut().heard().contains(rank);
        if hears_now {
            assert_eq!(board.own_mut().cause(), Some(&cause(world_size - 1)));
            board.own_mut().post(Fact::Heard(RankSet::of(rank)));
        }
        if is_whole_now || hears_now {
            milestones
                .send(Instant::now())
                .expect("the main thread listens");
        }
        lifeline.send(&mut board);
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
        let mut board = Replicas::default();
        (
            Lifeline::open(rank, world_size, &NetworkOptions::default(), &mut board)
                .expect("a port; raise ulimit -n"),
            board,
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
        for (lifeline, board) in ranks {
            let sender = sender.clone();
            threads.spawn(move || run_rank(job, lifeline, board, &sender));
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
    for world_size in numbers {
        let values: Vec<_> = (0..repeats)
            .map(|_| notice_time(world_size).as_secs_f64() * 1e3)
            .collect();
        let work = format!("A notice reaches {world_size} ranks on loopback");
        println!(
            "{}",
            serde_json::json!({"work": work, "subject": "unhang", "unit": "ms", "values": values, "cpu": null})
        );
    }
}
