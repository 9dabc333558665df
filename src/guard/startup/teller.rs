//! A rank that has failed at start-up stays, within limits, until the others have heard why.
//!
//! SIGTERM ends the stay at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::board::{Board, Note};
use super::place::{Host, Place};
use super::rules::{SKEW, Stay};
use super::staying::Staying;
use super::waiter::Wait;
use crate::diagnose::Life;
use crate::guard::runtime::Runtime;
use crate::lifeline::{Cause, RankSet};
use crate::status::Sibling;
use crate::text::in_seconds;

/// A shorter stay is not worth a word.
const QUIET: Duration = Duration::from_secs(3);

pub struct Teller {
    runtime: Arc<Runtime>,
    place: Place,
    note: Note,
    has_arrived: bool,
    stay: Stay,
    staying: Staying,
    launch: u32,
    /// The ranks that have been seen on this host.
    seen: RankSet,
}

impl Teller {
    /// `None` if there is nobody to tell. From here on it holds this rank's exit.
    pub fn new(
        runtime: Arc<Runtime>,
        cause: &Cause,
        wait: Option<Arc<Wait>>,
        may_make_group: bool,
    ) -> Option<Self> {
        let known = wait.as_ref().map(|wait| wait.place.clone());
        let place = known.or_else(|| Place::new(None, None))?;
        let launch = runtime.read().launch();
        if Sibling::all(launch, place.world_size)
            .iter()
            .any(|it| it.rank() == place.rank && it.is_ancestor())
        {
            return None;
        }
        // A rank that has made steps without a group has not failed at start-up.
        let may_make_group = may_make_group && cause.step <= Some(0);
        let stay = Stay::of_failed_rank(may_make_group, &place, runtime.read().policy().limits());
        Some(Self {
            note: Note::new(cause, &place),
            has_arrived: wait.is_some_and(|wait| wait.has_arrived.load(SeqCst)),
            staying: Staying::begin(&runtime, stay),
            runtime,
            place,
            stay,
            launch,
            seen: RankSet::default(),
        })
    }

    pub fn run(mut self) {
        let life = Life::Failed(self.note.to_text());
        self.runtime.update(|state| state.startup = Some(life));
        let started_us = self.runtime.read().started_us();
        let (began, mut has_spoken) = (Instant::now(), false);
        // Whatever listens at the address of a rank 0 that has not come that far is another job's.
        let may_have_store =
            self.place.host != Host::Rank0 || self.place.rank != 0 || self.has_arrived;
        loop {
            let post = |board: Board| board.post(&self.note, self.has_arrived, started_us);
            if may_have_store && Board::open(&self.place).and_then(post).is_ok() {
                return self.staying.until_heard(&self.place, self.place.attempt, 1);
            }
            let stayed = began.elapsed();
            if stayed >= self.stay.for_store || self.has_arrived || !self.is_awaited(stayed) {
                return;
            }
            if stayed >= QUIET && !std::mem::replace(&mut has_spoken, true) {
                let (me, limit) = (self.place.rank, in_seconds(self.stay.for_store));
                self.runtime.say(&format!(
                    "rank {me} stays up to {limit} to tell the ranks that will meet at {} (UNHANG_STARTUP_NOTICE)",
                    self.place.address()
                ));
            }
            if !self.staying.pause(self.place.period()) {
                return;
            }
        }
    }

    /// With no store, only the ranks on rank 0's host can learn that there will be none.
    fn is_awaited(&mut self, stayed: Duration) -> bool {
        let siblings = Sibling::all(self.launch, self.place.world_size);
        self.seen
            .absorb(&siblings.iter().map(Sibling::rank).collect());
        if self.place.rank != 0 {
            let is_up =
                |it: &Sibling| it.rank() == 0 && !matches!(it.life(), Some(Life::Failed(_)));
            return !self.seen.contains(0) || siblings.iter().any(is_up);
        }
        let is_told = |it: &Sibling| matches!(it.life(), Some(Life::Waiting { is_told: true, .. }));
        let may_be_more = self.seen.len() + 1 < self.place.world_size && stayed < 2 * SKEW;
        may_be_more || !siblings.iter().all(is_told)
    }
}
