//! When the guard examines a job that does not advance, when it speaks, and when it ends the job.
//!
//! Only a proof ends one, or the user's own stall timeout. A pause is examined ever more seldom.

use std::time::{Duration, Instant};

use super::context::Context;
use super::messages::{Action, Diagnosis};
use super::stall::Survey;
use crate::Deadline;
use crate::guard::report::in_seconds;
use crate::lifeline::{Bulletin, Cause, CauseKind, Fact, RankSet};

/// An absent rank is looked at twice, this far apart, to see whether it works.
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const STILL_ENOUGH: Duration = Duration::from_secs(3);
/// How long a stall timeout waits for its finding.
const EXAMINATION_PATIENCE: Duration = Duration::from_secs(10);
/// A job that has come back from a pause may well come back from one this many times as long.
const PAUSE_FACTOR: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Said {
    Nothing,
    Stall,
    Proof,
}

/// A time in which no rank advances.
struct Pause {
    since: Instant,
    /// The sum of all counts.
    total: u64,
    is_protected: bool,
    /// How far into the pause to examine the job next.
    next_look: Duration,
    last: Option<Diagnosis>,
    said: Said,
    /// Whether a stall report waits for the stacks.
    owes_stacks: bool,
    /// The stall timeout's cause, and when to post it with no finding.
    timeout: Option<(String, Deadline)>,
}

#[derive(Default)]
pub struct Findings {
    pause: Option<Pause>,
    /// When the examination that is under way began.
    examining: Option<Instant>,
    /// The last bulletin that this rank has printed or passed over.
    seen: Option<u64>,
}

impl Findings {
    /// Ends the pause, as a rank has advanced.
    pub fn resume(&mut self, context: &mut Context) {
        if let Some(pause) = self
            .pause
            .take()
            .filter(|pause| pause.said != Said::Nothing)
        {
            let length = in_seconds(context.readings.now - pause.since);
            let culprits = pause.last.map(|last| last.ranks).unwrap_or_default();
            self.publish(
                format!("the job moves again, after {length}"),
                &culprits,
                context,
            );
        }
    }

    /// Has the next stall report printed, whatever has been said.
    pub fn start_over(&mut self) {
        self.pause.take_if(|pause| pause.said != Said::Proof);
    }

    pub fn take_survey(&mut self, survey: &Survey, stall: Option<String>, context: &mut Context) {
        let now = context.readings.now;
        let since = now.checked_sub(survey.idle).unwrap_or(now);
        // A rank that stops answering changes the total too.
        let has_moved = |pause: &Pause| {
            pause.total != survey.total && since > pause.since + Duration::from_secs(1)
        };
        if self.pause.as_ref().is_some_and(has_moved) {
            self.resume(context);
        }
        // A rank that is idle while the others advance, as an evaluator is, keeps asking.
        if survey.idle < context.limits.first_look() && stall.is_none() {
            self.pause.take_if(|pause| pause.said == Said::Nothing);
            return;
        }
        let pause = self.pause.get_or_insert(Pause {
            since,
            total: survey.total,
            is_protected: false,
            next_look: context.limits.first_look(),
            last: None,
            said: Said::Nothing,
            owes_stacks: false,
            timeout: None,
        });
        (pause.since, pause.is_protected) = (since, survey.is_protected);
        match stall {
            Some(report) if survey.is_fatal => {
                pause
                    .timeout
                    .get_or_insert((report, context.after(EXAMINATION_PATIENCE)));
                pause.owes_stacks = true;
            }
            Some(report) if pause.said == Said::Nothing => {
                context.say(report);
                (pause.said, pause.owes_stacks) = (Said::Stall, true);
            }
            _ => {}
        }
    }

    /// Starts what is due, and gives when to call it again.
    pub fn check(&mut self, longest_pause: Duration, context: &mut Context) -> Deadline {
        let now = context.readings.now;
        let Some(pause) = &mut self.pause else {
            return Deadline::Never;
        };
        if let Some((report, _)) = pause.timeout.take_if(|(_, due)| context.has_passed(*due)) {
            context.post(Fact::Cause(context.cause(CauseKind::Stall, &report)));
        }
        let timeout = pause
            .timeout
            .as_ref()
            .map_or(Deadline::Never, |(_, due)| *due);
        let may_look = context.readings.has_lifeline && !pause.is_protected;
        let look = Some(Deadline::At(pause.since).plus(pause.next_look)).filter(|_| may_look);
        let look = look.unwrap_or(Deadline::Never);
        if self.examining.is_some() {
            return timeout;
        }
        if !pause.owes_stacks && !context.has_passed(look) {
            return timeout.min(look);
        }
        // Stacks cost far more than the records of calls, so an ordinary pause is spared them.
        let (idle, absence) = (now - pause.since, absence_limit(longest_pause, context));
        let is_someone_absent = pause.last.as_ref().is_some_and(|last| last.is_absence);
        let is_unusual = idle.saturating_add(BETWEEN_LOOKS) >= absence
            || (is_someone_absent && idle > longest_pause * 2);
        let with_stacks = pause.owes_stacks || (is_unusual && pause.said == Said::Nothing);
        context.actions.push(Action::Examine { with_stacks });
        self.examining = Some(now);
        timeout
    }

    pub fn take_diagnosis(
        &mut self,
        found: Diagnosis,
        longest_pause: Duration,
        context: &mut Context,
    ) {
        let (began, limits) = (self.examining.take(), context.limits);
        let is_current = |pause: &&mut Pause| began >= Some(pause.since);
        let Some(pause) = self.pause.as_mut().filter(is_current) else {
            return;
        };
        if context.replica().cause().is_some() {
            return;
        }
        let (idle, absence) = (
            context.readings.now - pause.since,
            absence_limit(longest_pause, context),
        );
        let is_first_absence = found.is_absence && pause.last.is_none();
        let milestones = [absence.saturating_sub(BETWEEN_LOOKS), absence].into_iter();
        let milestones = milestones.chain(found.proof.map(|_| limits.deadlock));
        pause.next_look = match is_first_absence && idle > longest_pause * 2 {
            true => idle,
            false => milestones
                .filter(|&time| time > idle)
                .fold(idle * 2, Duration::min),
        };
        let is_idle = found.still_for >= STILL_ENOUGH || limits.is_stall_report_given;
        let proof = found.proof.filter(|_| !pause.is_protected);
        let is_fatal = proof.is_some() && limits.may_exit && idle >= limits.deadlock;
        let news = match &found.report {
            None => None,
            Some(report) if proof.is_some() && pause.said < Said::Proof => {
                let end = match limits.may_exit && limits.deadlock != Duration::MAX {
                    true => format!(
                        "\nThe job cannot go on, and ends {} after it stopped (UNHANG_DEADLOCK).",
                        in_seconds(limits.deadlock)
                    ),
                    false => String::new(),
                };
                Some((Said::Proof, format!("{}{end}", report.trim_end())))
            }
            Some(report) => {
                let is_absent =
                    found.is_absence && is_idle && idle >= absence && !pause.is_protected;
                let is_due = pause.owes_stacks || (is_absent && pause.said == Said::Nothing);
                is_due.then(|| (Said::Stall, report.clone()))
            }
        };
        if let Some(kind) = proof.filter(|_| is_fatal) {
            context.post(Fact::Cause(cause_of(
                &found,
                kind,
                found.summary.clone(),
                context,
            )));
        } else if let Some((report, _)) = pause.timeout.take_if(|_| found.report.is_some()) {
            let message = match found.ranks.is_empty() {
                true => report,
                false => format!("{}; {report}", found.summary),
            };
            context.post(Fact::Cause(cause_of(
                &found,
                found.proof.unwrap_or(CauseKind::Stall),
                message,
                context,
            )));
        }
        pause.owes_stacks &= found.report.is_none();
        pause.said = pause
            .said
            .max(news.as_ref().map_or(Said::Nothing, |news| news.0));
        let culprits = found.ranks.clone();
        // One with stacks has the culprit's line.
        if found.report.is_some()
            || pause
                .last
                .as_ref()
                .is_none_or(|last| last.ranks != found.ranks)
        {
            pause.last = Some(found);
        }
        if let Some((_, text)) = news {
            self.publish(text, &culprits, context);
        }
    }

    /// Puts the finding in the place of an engine's timeout, which names only a victim.
    pub fn explain_timeout(&mut self, context: &mut Context) {
        let Some(timeout) = context
            .replica()
            .cause()
            .filter(|cause| cause.is_a_timeout())
        else {
            return;
        };
        if let Some(found) = self.pause.take().and_then(|pause| pause.last)
            && !found.ranks.is_empty()
        {
            let Cause { rank, message, .. } = timeout;
            let message = format!(
                "{}; the engine then gave up on rank {rank}: {message}",
                found.summary
            );
            let kind = found.proof.unwrap_or(CauseKind::Stall);
            context.post(Fact::Cause(cause_of(&found, kind, message, context)));
        }
    }

    /// Prints it here, and in the log of the first of the culprits.
    fn publish(&mut self, text: String, culprits: &RankSet, context: &mut Context) {
        let number = context
            .replica()
            .bulletin()
            .map_or(0, |last| last.number + 1);
        if let Some(reader) = culprits
            .iter()
            .next()
            .filter(|&rank| rank != context.here.rank)
        {
            context.post(Fact::Bulletin(Bulletin::new(number, reader, &text)));
        }
        context.say(text);
    }

    pub fn print_bulletin(&mut self, context: &mut Context) {
        if let Some(bulletin) = context.replica().bulletin()
            && self.seen.replace(bulletin.number) != Some(bulletin.number)
            && bulletin.reader == context.here.rank
        {
            context.say(bulletin.text.clone());
        }
    }
}

fn absence_limit(longest_pause: Duration, context: &Context) -> Duration {
    let limits = context.limits;
    match limits.is_stall_report_given {
        true => limits.absence_report,
        false => limits
            .absence_report
            .max(longest_pause.saturating_mul(PAUSE_FACTOR)),
    }
}

/// It lies with the first of the finding's ranks, if it names any.
fn cause_of(found: &Diagnosis, kind: CauseKind, message: String, context: &Context) -> Cause {
    let own = context.cause(kind, &message);
    match found.ranks.iter().next().filter(|&rank| rank != own.rank) {
        Some(rank) => Cause {
            rank,
            host: found.host.clone(),
            step: None,
            collectives: None,
            ..own
        },
        None => own,
    }
}
