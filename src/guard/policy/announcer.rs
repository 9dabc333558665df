//! What a rank says about a failure, and in which order: its own error first, then the cause.

use std::time::Duration;

use super::context::Context;
use super::messages::Action;
use super::uneven;
use crate::guard::config::{Failure, Sample};
use crate::guard::report::{cause, death, restart};
use crate::lifeline::{Cause, CauseKind, Death, Fact, Obituary, RankSet, Replica};

/// How long a symptom waits for a better explanation.
const SYMPTOM_WAIT: Duration = Duration::from_millis(200);
/// The wait when one is surely on its way: a `finally` destroys the group before its error is seen.
const EXPLANATION_WAIT: Duration = Duration::from_secs(2);

/// The first error that was raised on this rank.
struct OwnError {
    cause: Cause,
    /// What to print under the summary. It is taken when it is printed.
    details: Option<String>,
    exit_status: Option<u8>,
    /// Whether the cause was still open when it was raised.
    is_candidate: bool,
    /// Whether the trainer already knew of a failure.
    had_noticed: bool,
}

#[derive(Default)]
pub struct Announcer {
    own: Option<OwnError>,
    /// The summary of the cause that was printed last.
    announced: Option<String>,
    /// The worker whose death is behind the next error.
    worker: Option<(String, Death)>,
    /// Whether the last report said that every rank has raised the error.
    is_on_every_rank: bool,
    writes: bool,
}

/// How long after the failure the replica's cause stays open for a better one.
pub fn explanation_wait(replica: &Replica, has_lifeline: bool) -> Duration {
    match replica.cause() {
        Some(cause) if cause.is_undescribed() && !replica.gone().contains(cause.rank) => {
            EXPLANATION_WAIT
        }
        Some(cause) if has_lifeline && cause.is_a_closed_connection() => EXPLANATION_WAIT,
        Some(cause) if has_lifeline && cause.is_symptom => SYMPTOM_WAIT,
        _ => Duration::ZERO,
    }
}

impl Announcer {
    pub fn is_settled(&self) -> bool {
        self.announced.is_some()
    }

    pub fn has_own_error(&self) -> bool {
        self.own.is_some()
    }

    pub fn awaits_description(&self) -> bool {
        self.own
            .as_ref()
            .is_some_and(|own| own.cause.is_undescribed())
    }

    pub fn own_exit_status(&self) -> Option<u8> {
        self.own.as_ref()?.exit_status
    }

    pub fn note_worker(&mut self, name: String, death: Death) {
        self.worker = Some((name, death));
    }

    /// Offers the error as the cause, and prints it unless something may yet explain it.
    pub fn raise(
        &mut self,
        mut failure: Failure,
        had_noticed: bool,
        was_signalled: bool,
        context: &mut Context,
    ) {
        let worker = self
            .worker
            .take()
            .filter(|_| !had_noticed || self.awaits_description());
        let (time_us, is_candidate, had_noticed) = match &self.own {
            None => (context.readings.time_us, !self.is_settled(), had_noticed),
            // Just earlier, so that it takes the place of what was known before.
            Some(own) if self.awaits_description() && !failure.is_undescribed => (
                own.cause.time_us.saturating_sub(1),
                own.is_candidate,
                own.had_noticed,
            ),
            Some(_) => return,
        };
        if let Some((name, death)) = &worker {
            death::put_before(name, death, &mut failure);
        }
        let mut own = cause::of_failure(&context.here, time_us, &failure);
        own.is_symptom &= worker.is_none() || own.kind == CauseKind::Engine;
        // An error that follows a signal is that signal's doing.
        let is_its_own = !(own.is_symptom || had_noticed || was_signalled || worker.is_some());
        if let Some(likeness) = restart::likeness(&own.message).filter(|_| is_its_own) {
            context.post(Fact::Alike(likeness, RankSet::of(own.rank)));
        }
        let known = context.replica().cause();
        let may_be_first = is_candidate && known.is_none_or(|known| own < *known);
        let repeats_the_cause = had_noticed
            && known.is_some_and(|known| {
                own.message.contains(&known.summary()) || own.message.contains(&known.message)
            });
        if may_be_first {
            if let Some((name, death)) = worker {
                context.post(Fact::Obituary(Obituary::new(&own, Some(name), death)));
            }
            context.post(Fact::Cause(own.clone()));
        } else if !own.is_symptom && !failure.is_printed && !repeats_the_cause {
            context.say(format!("also, {}", own.summary()));
        }
        let is_cut = !failure.is_undescribed && !own.summary().ends_with(&failure.message);
        let details = match failure.traceback {
            _ if failure.is_printed => String::new(),
            traceback if traceback.is_empty() && is_cut => failure.message,
            traceback => traceback,
        };
        self.own = Some(OwnError {
            cause: own.clone(),
            details: Some(details),
            exit_status: failure.exit_status,
            is_candidate,
            had_noticed,
        });
        if may_be_first && !own.is_symptom {
            self.print_own(&own, context);
        }
    }

    /// Puts uneven input in the place of an engine's error, if that explains this rank's.
    pub fn explain(&self, sample: &Sample, context: &mut Context) {
        let is_engine = |cause: &&Cause| cause.kind == CauseKind::Engine;
        if let Some(own) = self.own.as_ref().map(|own| &own.cause).filter(is_engine)
            && let Some(known) = context.replica().cause().filter(is_engine)
            && !self.is_settled()
            && let Some(short) = uneven::behind_engine_error(sample, context.replica(), own.rank)
        {
            let time_us = known.time_us.saturating_sub(1);
            let uneven = cause::as_uneven(
                Cause {
                    time_us,
                    ..own.clone()
                },
                short,
            );
            context.post(Fact::Cause(uneven));
        }
        // A proof need not wait for a better explanation, once every rank is seen to be alive.
        let (replica, me) = (context.replica(), context.here.rank);
        if let Some(known) = replica.cause().filter(|it| it.kind == CauseKind::Uneven)
            && (known.is_symptom && known.reporter == me && !self.is_settled())
            && replica.all_present_are_in(replica.heard())
            && uneven::is_proven_of(known.rank, sample, replica)
        {
            let proven = Cause {
                is_symptom: false,
                ..known.clone()
            };
            context.post(Fact::Cause(proven));
        }
    }

    /// Prints the cause, unless that has been done. Word of an earlier failure may come late.
    pub fn announce(&mut self, context: &mut Context) {
        let Some(cause) = context.replica().cause() else {
            return;
        };
        let (me, summary) = (context.here.rank, cause.summary());
        let replica = context.replica();
        let is_on_every_rank = restart::is_on_every_rank(cause, replica, context.world_size);
        let is_news =
            std::mem::replace(&mut self.is_on_every_rank, is_on_every_rank) != is_on_every_rank;
        // A rank that is dying may have no time to write.
        let mut survivors = replica.present();
        if replica.obituary().is_some_and(|it| it.worker.is_none()) {
            survivors = survivors.without(&RankSet::of(cause.rank));
        }
        // All write the same bytes, so the report survives the loss of any. One that has written
        // goes on to, or its outdated report could be the last to land.
        self.writes |= me == cause.reporter || me == 0 || survivors.iter().next() == Some(me);
        let writes = self.writes;
        let cause = match self.announced.replace(summary.clone()) {
            Some(earlier) if earlier == summary => {
                let again = (writes && is_news).then(|| Action::WriteReport(cause.clone()));
                return context.actions.extend(again);
            }
            _ if cause.was_raised_by(me)
                || (cause.kind, cause.rank) == (CauseKind::Lost, me) && cause.reporter == me =>
            {
                let cause = cause.clone();
                self.print_own(&cause, context);
                cause
            }
            earlier => {
                let cause = cause.clone();
                let correction = earlier.map_or("", |_| " (an earlier cause has come to light)");
                context.say(format!("rank {me} stops{correction}: {summary}"));
                context.actions.push(Action::WriteErrorFile(cause.clone()));
                cause
            }
        };
        let absent = context.absentees();
        if me == cause.reporter && !absent.is_empty() {
            let untold = format!("rank {me} cannot tell {absent}, which never joined its lifeline");
            context.actions.push(Action::SayWhyAbsent(untold));
        }
        if writes {
            context.actions.push(Action::WriteReport(cause));
        }
    }

    fn print_own(&mut self, cause: &Cause, context: &mut Context) {
        if let Some(details) = self.own.as_mut().and_then(|own| own.details.take()) {
            context.say(format!("{}\n{details}", cause.summary()));
            context.actions.push(Action::WriteErrorFile(cause.clone()));
        }
    }
}
