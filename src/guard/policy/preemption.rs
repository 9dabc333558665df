//! Turns a signal to any one rank into one step at which all ranks stop.
//!
//! Each rank answers with its count, and takes no further step until rank 0 gives the verdict.

use std::time::{Duration, Instant};

use super::context::Context;
use super::messages::Action;
use crate::Deadline;
use crate::guard::report::in_seconds;
use crate::lifeline::{Fact, RankSet, StopRound, Verdict};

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
    ruling: Ruling,
    /// The last round that this rank answered, and when.
    answered: Option<(u32, Instant)>,
    /// The signal that this rank got, until it has said what came of it.
    signal: Option<String>,
}

fn round(number: u32) -> StopRound {
    StopRound {
        number,
        ..StopRound::default()
    }
}

impl Preemption {
    pub fn ruling(&self) -> Ruling {
        self.ruling
    }

    pub fn request(&mut self, signal: String, context: &mut Context) {
        if context.world_size != Some(1) && !context.readings.has_lifeline {
            return refuse(&signal, "there is no lifeline to agree over", context);
        }
        if self.ruling == Ruling::GoOn {
            let last = context.replica().stop().map_or(0, |round| round.number);
            let is_answered = self.answered.is_some_and(|(number, _)| number == last);
            context.post(Fact::Stop(round(last.saturating_add(is_answered.into()))));
        }
        self.signal = Some(signal).filter(|_| !matches!(self.ruling, Ruling::StopAt(_)));
    }

    pub fn answer(&self, count: u64, context: &mut Context) {
        if let Some((number, _)) = self.answered {
            let answered = RankSet::of(context.here.rank);
            context.post(Fact::Stop(StopRound {
                answered,
                highest: count,
                ..round(number)
            }));
        }
    }

    pub fn advance(&mut self, context: &mut Context) -> Option<()> {
        let (now, patience) = (context.readings.now, context.limits.agree);
        let world_size = context.world_size.unwrap_or(u32::MAX);
        let StopRound {
            number,
            answered,
            highest,
            mut verdict,
        } = context.replica().stop()?.clone();
        let Some((_, since)) = self.answered.filter(|&(last, _)| last == number) else {
            (self.answered, self.ruling) = (Some((number, now)), Ruling::Wait);
            context.actions.push(Action::DivertSteps);
            return None;
        };
        let finished = context.replica().finished().clone();
        if context.here.rank == 0 && verdict.is_none() {
            verdict = match answered.covers(world_size) {
                _ if !finished.is_empty() || highest == GONE_ON => Some(Verdict::GoOn),
                true => Some(Verdict::StopAt(highest.saturating_add(1))),
                false => (now - since >= patience).then_some(Verdict::GoOn),
            };
            context.post(Fact::Stop(StopRound {
                verdict,
                ..round(number)
            }));
        }
        let may_come =
            now - since < patience.saturating_mul(2) && !context.replica().gone().contains(0);
        let ruling = match verdict {
            Some(Verdict::StopAt(step)) => Ruling::StopAt(step),
            Some(Verdict::GoOn) => Ruling::GoOn,
            None if may_come => return None,
            None => {
                // Rank 0 may only be paused, and must not name a step that this rank is about to pass.
                context.post(Fact::Stop(StopRound {
                    highest: GONE_ON,
                    ..round(number)
                }));
                Ruling::GoOn
            }
        };
        let is_new = std::mem::replace(&mut self.ruling, ruling) != ruling;
        let signal = self.signal.take();
        match ruling {
            _ if context.replica().cause().is_some() => {}
            Ruling::StopAt(step) if is_new && context.here.rank == 0 => {
                context.say(format!("asked to stop: every rank stops at step {step}"));
            }
            Ruling::GoOn if finished.is_empty() => {
                let silent = Some(RankSet::all(world_size).without(&answered));
                let silent = silent
                    .filter(|ranks| !ranks.is_empty())
                    .unwrap_or(RankSet::of(0));
                let why = format!("{silent} did not answer within {}", in_seconds(patience));
                refuse(&signal?, &why, context);
            }
            Ruling::GoOn => refuse(&signal?, &format!("{finished} already finished"), context),
            _ => {}
        }
        None
    }

    /// When rank 0 gives up on an answer, and when the others give up on rank 0.
    pub fn timers(&self, patience: Duration) -> [Deadline; 2] {
        let waiting = self.answered.filter(|_| self.ruling == Ruling::Wait);
        let first = waiting.map_or(Deadline::Never, |(_, since)| {
            Deadline::At(since).plus(patience)
        });
        [first, first.plus(patience)]
    }
}

fn refuse(signal: &str, why: &str, context: &mut Context) {
    let rank = context.here.rank;
    context.say(format!(
        "rank {rank} got {signal}, but no rank stops: {why}"
    ));
}
