//! Turns a signal to any one rank into one step at which all ranks stop.
//!
//! Each rank answers with its count, and takes no further step until rank 0 gives the verdict.

use std::time::{Duration, Instant};

use super::limits::in_seconds;
use super::machine::plus;
use super::steps::Steps;
use crate::Deadline;
use crate::lifeline::{Fact, RankSet, Replica, StopRound, Verdict};

/// The count with which a rank takes its answer back.
const GONE_ON: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ruling {
    #[default]
    GoOn,
    Wait,
    StopAt(u64),
}

#[derive(Default)]
pub struct Preemption {
    pub ruling: Ruling,
    /// The last round that this rank answered, and when.
    answered: Option<(u32, Instant)>,
    /// The signal that this rank got, until it has said what came of it.
    signal: Option<String>,
}

impl Preemption {
    pub fn request(&mut self, signal: String, board: &mut Replica) {
        if self.ruling == Ruling::GoOn {
            let is_answered = |round: &StopRound| {
                self.answered
                    .is_some_and(|(number, _)| number == round.number)
            };
            let number = board.stop().map_or(0, |round| {
                round.number.saturating_add(is_answered(round).into())
            });
            board.post(Fact::Stop(StopRound {
                number,
                ..StopRound::default()
            }));
        }
        self.signal = Some(signal).filter(|_| !matches!(self.ruling, Ruling::StopAt(_)));
    }

    /// Gives what to print, if anything.
    pub fn advance(
        &mut self,
        board: &mut Replica,
        rank: u32,
        world_size: u32,
        steps: &Steps,
        patience: Duration,
        now: Instant,
    ) -> Option<String> {
        let number = board.stop()?.number;
        if self.answered.is_none_or(|(answered, _)| answered != number) {
            self.answered = Some((number, now));
            self.ruling = Ruling::Wait;
            board.post(Fact::Stop(StopRound {
                number,
                answered: RankSet::of(rank),
                highest: steps.divert(),
                verdict: None,
            }));
        }
        let waited = now - self.answered?.1;
        let round = board.stop()?;
        if rank == 0 && round.verdict.is_none() {
            let verdict = match round.answered.covers(world_size) {
                _ if !board.finished().is_empty() || round.highest == GONE_ON => {
                    Some(Verdict::GoOn)
                }
                true => Some(Verdict::StopAt(round.highest.saturating_add(1))),
                false => (waited >= patience).then_some(Verdict::GoOn),
            };
            board.post(Fact::Stop(StopRound {
                number,
                verdict,
                ..StopRound::default()
            }));
        }
        let round = board.stop()?;
        let before = self.ruling;
        self.ruling = match round.verdict {
            Some(Verdict::StopAt(step)) => Ruling::StopAt(step),
            None if waited < patience.saturating_mul(2) && !board.gone().contains(0) => {
                return None;
            }
            _ => Ruling::GoOn,
        };
        if round.verdict.is_none() {
            // Rank 0 may only be paused, and must not name a step that this rank is about to pass.
            board.post(Fact::Stop(StopRound {
                number,
                highest: GONE_ON,
                ..StopRound::default()
            }));
        }
        let round = board.stop()?;
        let signal = self.signal.take();
        match self.ruling {
            Ruling::StopAt(step) if before != self.ruling && rank == 0 => {
                Some(format!("asked to stop: every rank stops at step {step}"))
            }
            Ruling::GoOn => {
                let silent = RankSet::all(world_size).without(&round.answered);
                let why = if board.finished().is_empty() {
                    format!(
                        "{} did not answer within {}",
                        if silent.is_empty() {
                            RankSet::of(0)
                        } else {
                            silent
                        },
                        in_seconds(patience)
                    )
                } else {
                    format!("{} already finished", board.finished())
                };
                Some(no_stop(rank, &signal?, &why))
            }
            _ => None,
        }
    }

    pub fn wake_at(&self, patience: Duration, now: Instant) -> Deadline {
        let Some((_, since)) = self.answered.filter(|_| self.ruling == Ruling::Wait) else {
            return Deadline::Never;
        };
        let verdict_due = plus(Deadline::At(since), patience);
        if verdict_due > Deadline::At(now) {
            verdict_due
        } else {
            plus(verdict_due, patience)
        }
    }
}

pub fn no_stop(rank: u32, signal: &str, why: &str) -> String {
    format!("rank {rank} got {signal}, but no rank stops: {why}")
}
