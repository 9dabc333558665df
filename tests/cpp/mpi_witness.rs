//! The library, with one more function: a thread that passes a rank's record to rank 0 through a
//! folder. Rank 0 prints each new finding as a line. It is built by test_mpi_waits.py.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use unhang::calls::{Part, Records, recorded};
use unhang::diagnose::waits::{Job, find};
use unhang::lifeline::RankSet;

fn wait_for(path: &Path) -> Vec<u8> {
    loop {
        match fs::read(path) {
            Ok(bytes) => return bytes,
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn snapshot(folder: &Path, round: u32, rank: u32, world_size: u32) -> Records {
    let file = |rank: u32| folder.join(format!("{round}-{rank}"));
    let draft = file(rank).with_extension("new");
    fs::write(
        &draft,
        postcard::to_stdvec(&Part::of(rank, recorded())).unwrap(),
    )
    .unwrap();
    fs::rename(draft, file(rank)).unwrap();
    let parts = (0..world_size).flat_map(|rank| {
        let parts: Vec<Part> = postcard::from_bytes(&wait_for(&file(rank))).unwrap();
        parts.into_iter().map(move |part| (part, RankSet::of(rank)))
    });
    parts.collect()
}

#[unsafe(no_mangle)]
pub extern "C" fn witness(rank: u32, world_size: u32) {
    let folder = PathBuf::from(env::var_os("TEST_FOLDER").unwrap());
    let job = Job {
        world_size,
        ..Job::default()
    };
    thread::spawn(move || {
        let (mut before, mut printed) = (Records::default(), None);
        for round in 0.. {
            let now = snapshot(&folder, round, rank, world_size);
            let found = find(&job, &now, Some(&before));
            if let Some(it) = found.as_ref().filter(|_| rank == 0 && found != printed) {
                let verdict = if it.is_proven { "proven" } else { "open" };
                println!(
                    "{verdict} {:?} [{}] {}",
                    it.kind,
                    it.ranks,
                    it.summary(|_| None)
                );
            }
            (before, printed) = (now, found);
            thread::sleep(Duration::from_millis(20));
        }
    });
}
