//! What the ranks keep in the engine's store at start-up, under `unhang/start/JOB/`.
//!
//! | Key | Holds |
//! |---|---|
//! | `note` | The first failure, as JSON. |
//! | `beat` | A count that a failed rank raises for as long as it stays. |
//! | `arrivals` | A line for each rank that has begun to wait: the rank, and the time. |
//! | `report` | Such a line for the rank that says who is missing. |
//! | `ATTEMPT/arrived`, `heard`, `failed` | How many ranks wait, have the note, or failed without waiting. |
//!
//! All keys lie under the attempt, unless the ranks may disagree on its number.

use std::io;

use serde::{Deserialize, Serialize};

use super::place::{Host, Place};
use super::store::Store;
use crate::guard::report::cause;
use crate::guard::runtime::now_us;
use crate::lifeline::{Cause, CauseKind, Position, RankSet};

/// How often a rank tries to put its note in the place of a later one.
const TRIES: usize = 4;

/// A rank's failure. Ranks of different releases read it, so fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    pub rank: u32,
    pub host: String,
    pub time_us: u64,
    pub attempt: u32,
    /// Whether nobody would start that rank again.
    pub is_final: bool,
    pub message: String,
    pub traceback: String,
}

impl Note {
    pub fn new(cause: &Cause, place: &Place) -> Self {
        Self {
            rank: place.rank,
            host: cause.host.clone(),
            time_us: cause.time_us,
            attempt: place.attempt,
            is_final: place.is_final,
            message: cause.message.clone(),
            traceback: cause.traceback.clone(),
        }
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        serde_json::from_slice(text).ok()
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn cause(&self) -> Cause {
        let there = Position {
            rank: self.rank,
            host: self.host.clone(),
            ..Position::default()
        };
        Cause {
            step: None,
            traceback: self.traceback.clone(),
            ..cause::at(&there, self.time_us, CauseKind::Error, &self.message)
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub arrived: i64,
    pub heard: i64,
    pub failed: i64,
}

/// One visit. The store's host has few descriptors to spare, so none is kept in between.
pub struct Board<'a> {
    store: Store,
    place: &'a Place,
}

impl<'a> Board<'a> {
    pub fn open(place: &'a Place) -> io::Result<Self> {
        Store::connect(&place.master).map(|store| Self { store, place })
    }

    fn key_of(&self, attempt: u32, name: &str) -> String {
        format!("unhang/start/{}/{attempt}/{name}", self.place.job)
    }

    fn key(&self, name: &str) -> String {
        match self.place.host {
            Host::FirstAgent => format!("unhang/start/{}/{name}", self.place.job),
            _ => self.key_of(self.place.attempt, name),
        }
    }

    fn own_line(&self) -> Vec<u8> {
        format!("{} {}\n", self.place.rank, now_us()).into_bytes()
    }

    /// The ranks in lines that were written in this attempt, which began at `started_us`.
    fn ranks_in(&self, lines: &[u8], started_us: u64) -> RankSet {
        let read = |line: &str| {
            let (rank, time_us) = line.split_once(' ')?;
            let is_current =
                self.place.host != Host::FirstAgent || time_us.parse::<u64>().ok()? >= started_us;
            (rank.parse::<u32>().ok()).filter(|&rank| is_current && rank < self.place.world_size)
        };
        String::from_utf8_lossy(lines)
            .lines()
            .filter_map(read)
            .collect()
    }

    pub fn arrive(&self) -> io::Result<()> {
        // This rank has been started again, so its failure is no news to those who come later.
        if self.place.host == Host::Rank0
            && self.note()?.is_some_and(|it| it.rank == self.place.rank)
        {
            self.store.set(&self.key("note"), b"none")?;
        }
        self.sign()?;
        self.count(self.place.attempt, "arrived")
    }

    /// Adds this rank to the arrivals, with the time.
    pub fn sign(&self) -> io::Result<()> {
        self.store.append(&self.key("arrivals"), &self.own_line())
    }

    pub fn missing(&self, started_us: u64) -> io::Result<RankSet> {
        let arrived = self.ranks_in(&self.store.get(&self.key("arrivals"))?, started_us);
        Ok(RankSet::all(self.place.world_size).without(&arrived))
    }

    /// True for only one rank of an attempt.
    pub fn claim_report(&self, started_us: u64) -> io::Result<bool> {
        let key = self.key("report");
        let last = self.store.get(&key)?;
        Ok(self.ranks_in(&last, started_us).is_empty()
            && self.store.replace(&key, &last, &self.own_line())?)
    }

    /// An earlier failure of this attempt stays, as this one may be its effect.
    pub fn post(&self, note: &Note, has_arrived: bool, started_us: u64) -> io::Result<()> {
        let is_earlier = |it: Note| {
            (it.attempt, it.is_final) == (note.attempt, note.is_final)
                && it.rank != note.rank
                && it.time_us <= note.time_us
                && (self.place.host != Host::FirstAgent || it.time_us >= started_us)
        };
        let key = self.key("note");
        for _ in 0..TRIES {
            let last = self.store.get(&key)?;
            if Note::parse(&last).is_some_and(is_earlier)
                || self.store.replace(&key, &last, note.to_text().as_bytes())?
            {
                break;
            }
        }
        self.beat(1)?;
        self.count(note.attempt, if has_arrived { "heard" } else { "failed" })
    }

    pub fn note(&self) -> io::Result<Option<Note>> {
        Ok(Note::parse(&self.store.get(&self.key("note"))?))
    }

    pub fn hear(&self, note: &Note) -> io::Result<()> {
        self.count(note.attempt, "heard")
    }

    /// Raises the beat by this much, and gives it.
    pub fn beat(&self, amount: i64) -> io::Result<i64> {
        self.store.add(&self.key("beat"), amount)
    }

    fn count(&self, attempt: u32, name: &str) -> io::Result<()> {
        self.store.add(&self.key_of(attempt, name), 1).map(drop)
    }

    pub fn tally(&self, attempt: u32) -> io::Result<Tally> {
        let read = |name| self.store.add(&self.key_of(attempt, name), 0);
        Ok(Tally {
            heard: read("heard")?,
            failed: read("failed")?,
            arrived: read("arrived")?,
        })
    }
}

/// Makes a visit to a store whose answers are what `socket` has to read, and gives the words for them.
#[cfg(fuzzing)]
pub fn fuzz(socket: std::os::unix::net::UnixStream, is_shared: bool) -> io::Result<String> {
    let place = Place {
        master: Default::default(),
        rank: 1,
        world_size: 6,
        host: [Host::Rank0, Host::FirstAgent][usize::from(is_shared)],
        job: String::new(),
        attempt: 0,
        is_final: true,
    };
    let store = Store(crate::os::unshared::Unshared::briefly(socket.into())?);
    let board = Board {
        store,
        place: &place,
    };
    let note = board.note()?.unwrap_or_default();
    let words = format!("{} {}", note.cause().summary(), board.missing(1)?);
    let _ = (board.post(&note, true, 1), board.claim_report(1));
    let _ = (board.arrive(), board.tally(0));
    Ok(words)
}
