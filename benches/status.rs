//! The simulated ranks of benches/status.py. Each gives the answer that a real rank has given.
//!
//! Arguments: the rendezvous directory, the world size, and the sizes to simulate. All ranks but the
//! first and the last join that job, a thread each, on loopback. It reads the process ids of those
//! two, and says "ready". When its input ends, it prints the answer's size in each simulated job.

use std::sync::OnceLock;
use std::time::Duration;

use unhang::Deadline;
use unhang::lifeline::simulator::Simulation;
use unhang::lifeline::{Card, Directory, Lifeline, NetworkOptions, News, Poll, Replicas};
use unhang::status::Specimen;

const RANKS_ON_A_HOST: u32 = 8;
const PATIENCE: Duration = Duration::from_secs(60);

/// That of a rank that waits, and that of the last rank, which holds the GIL.
static SPECIMENS: OnceLock<[Specimen; 2]> = OnceLock::new();

fn items(question: &[u8], rank: u32, world_size: u32) -> Vec<Vec<u8>> {
    let specimen = &SPECIMENS.wait()[usize::from(rank == world_size - 1)];
    specimen.answer(question, &format!("node{}", rank / RANKS_ON_A_HOST))
}

fn run_rank(rank: u32, world_size: u32, directory: &Directory) -> ! {
    let (mut poll, mut replicas) = (Poll::default(), Replicas::default());
    let options = NetworkOptions {
        interfaces: vec!["lo".to_owned()],
        ..NetworkOptions::default()
    };
    let mut lifeline =
        Lifeline::open(rank, world_size, &options, &mut replicas).expect("a port; raise ulimit -n");
    (directory.publish(rank, &lifeline.card().to_text())).expect("a directory");
    loop {
        for news in lifeline.advance(&poll, &mut replicas) {
            match news {
                News::Wanted(ranks) => (ranks.into_iter())
                    .filter_map(|rank| Card::parse(directory.lookup(rank)?.as_bytes()))
                    .for_each(|card| lifeline.learn(card)),
                News::Question { id, question, .. } => {
                    lifeline.answer(id, items(&question, rank, world_size))
                }
                _ => {}
            }
        }
        lifeline.send(&mut replicas);
        poll.clear();
        let until = lifeline.watch(&mut poll);
        poll.wait(until.map_or(Deadline::Never, Deadline::At));
    }
}

/// The bytes of the merged answer, and all that crossed any connection for it.
fn sizes(world_size: u32) -> (usize, u64) {
    let mut job = Simulation::new(0);
    job.answerer = Box::new(move |rank, question| Some(items(question, rank, world_size)));
    job.spawn(world_size).for_each(|id| job.enter(id));
    let is_whole = |job: &Simulation| {
        (0..world_size).all(|id| job.replicas(id).own().joined().covers(world_size))
    };
    job.run_until(PATIENCE, is_whole).expect("all ranks join");
    job.run_for(PATIENCE);
    let before = job.traffic().bytes;
    job.act(0, |lifeline, _| {
        lifeline.ask(Vec::new(), Duration::from_secs(2))
    });
    job.run_for(PATIENCE);
    let Some(News::Answers { answers, .. }) = job.news(0).last() else {
        panic!("the asker has no answer");
    };
    assert!(answers.unanswered.is_empty() && answers.cut.is_empty());
    let merged = postcard::to_stdvec(&answers.items).expect("bytes").len();
    (merged, job.traffic().bytes - before)
}

fn main() {
    let mut arguments = std::env::args().skip(1);
    let Some(path) = arguments.next().filter(|it| it != "--bench") else {
        return eprintln!("benches/status.py runs this");
    };
    let mut numbers = arguments.filter_map(|word| word.parse::<u32>().ok());
    let world_size = numbers.next().expect("a world size");
    let directory = &*Box::leak(Box::new(Directory::new(path.into())));
    for rank in 1..world_size - 1 {
        std::thread::spawn(move || run_rank(rank, world_size, directory));
    }
    println!("started");
    let mut lines = std::io::stdin().lines().map_while(Result::ok);
    let mut next = || Specimen::of(lines.next()?.parse().ok()?);
    SPECIMENS.get_or_init(|| [(); 2].map(|()| next().expect("a rank that answers")));
    println!("ready");
    lines.for_each(drop);
    for size in numbers {
        let (merged, all) = sizes(size);
        for (what, bytes) in [("as merged", merged as u64), ("on all connections", all)] {
            let work = format!("Status: the answer of {size} simulated ranks, {what}");
            let values = [bytes as f64 / 1024.0];
            let line = serde_json::json!({"work": work, "subject": "unhang", "unit": "KiB", "values": values});
            println!("{line}");
        }
    }
}
