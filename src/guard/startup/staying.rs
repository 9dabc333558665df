//! Holds the exit of a rank that is to end at start-up, while it is still of use to the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::board::Board;
use super::place::Place;
use super::rules::Stay;
use crate::Deadline;
use crate::guard::api::{Protection, Section, protect};
use crate::guard::runtime::{Runtime, State};
use crate::os::signals::{self, SIGTERM};

pub struct Staying {
    runtime: Arc<Runtime>,
    stay: Stay,
    began: Instant,
    _hold: Option<Section>,
}

impl Staying {
    pub fn begin(runtime: &Arc<Runtime>, stay: Stay) -> Self {
        Self {
            runtime: Arc::clone(runtime),
            stay,
            began: Instant::now(),
            _hold: protect(&Protection {
                limit: Some(stay.limit()),
                is_background: true,
                ..Protection::default()
            }),
        }
    }

    /// False if the stay is to end: a launcher's SIGTERM must not wait for it.
    pub fn pause(&self, span: Duration) -> bool {
        let is_over = |state: &State| state.policy().is_over() || signals::is_waiting(SIGTERM);
        !is_over(&self.runtime.wait(Deadline::after(span), is_over))
    }

    /// Returns once the others have the note of this attempt, or the store has gone. Each look
    /// raises the beat by `beat`.
    pub fn until_heard(&self, place: &Place, attempt: u32, beat: i64) {
        let shown = Instant::now();
        let look = |board: Board| board.beat(beat).and_then(|_| board.tally(attempt));
        while let Ok(tally) = Board::open(place).and_then(look)
            && !(self.stay).is_over(
                tally,
                place.world_size,
                self.began.elapsed(),
                shown.elapsed(),
            )
            && self.pause(place.period())
        {}
    }
}
