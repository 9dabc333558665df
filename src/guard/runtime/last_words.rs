//! Keeps this rank's will with its neighbours: its memory counts, and its words when a signal comes.

use crate::guard::config::Limits;
use crate::lifeline::{Death, LastWords, Lifeline, News, Position};
use crate::os::signals;
use crate::status::deaths::{self, MemoryWatch, Scribe};
use crate::status::workers::Ended;
use crate::{Deadline, env};

pub struct Will {
    scribe: Scribe,
    memory: MemoryWatch,
    is_under_open_mpi: bool,
}

impl Will {
    pub fn new() -> Self {
        Self {
            scribe: Scribe::default(),
            memory: MemoryWatch::new(),
            is_under_open_mpi: env::variable("OMPI_COMM_WORLD_SIZE").is_some_and(|it| it != "1"),
        }
    }

    /// Open MPI installs its handlers only where there are none, and has by the time of a lifeline.
    pub fn take_last_words(&mut self, limits: &Limits, has_lifeline: bool) {
        self.is_under_open_mpi &= !has_lifeline;
        let patience = limits.last_words * u32::from(!self.is_under_open_mpi);
        signals::take_last_words(patience, limits.names_senders);
    }

    pub fn leave_with(&self, lifeline: &mut Lifeline) {
        lifeline.set_kill_counts(self.memory.counts().clone());
    }

    /// Gives the words, once, when nothing can save the process. `send` flushes the lifeline.
    pub fn advance(
        &mut self,
        here: &Position,
        mut lifeline: Option<&mut Lifeline>,
        mut send: impl FnMut(&mut Lifeline),
    ) -> Option<LastWords> {
        let with_counts = |words| LastWords {
            step: Some(here.step),
            collectives: here.collectives,
            ..words
        };
        let last = self.scribe.advance(|words| {
            if let Some(lifeline) = &mut lifeline {
                lifeline.set_last_words(words.cloned().map(with_counts));
                send(lifeline);
            }
        });
        if self.memory.advance() {
            lifeline.into_iter().for_each(|it| self.leave_with(it));
        }
        last.map(with_counts)
    }

    pub fn close(&mut self) {
        self.memory.close();
    }

    pub fn wake_at(&self) -> Deadline {
        self.scribe.wake_at()
    }

    /// The name and the death of the one among these workers that has most to say.
    pub fn explain_workers(&self, mut ended: Vec<Ended>) -> Option<(String, Death)> {
        ended.sort_by_key(|it| it.words.is_none());
        let Ended { name, words } = ended.into_iter().next()?;
        let death = words.map(|words| Death::Signal(Box::new(words)));
        Some((
            name,
            death.or_else(|| self.memory.recent_kill().map(Death::OutOfMemory))?,
        ))
    }
}

/// Adds what the kernel's counts say of a rank that was lost on this host.
pub fn explain_loss(news: &mut News) {
    if let News::Lost { death, .. } = news
        && let Death::Silent(Some(counts)) = death
        && let Some(found) = deaths::explain(counts)
    {
        *death = found;
    }
}
