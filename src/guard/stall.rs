//! Finds out whether any rank still advances, and says where they all are if none does.
//!
//! A healthy job sends nothing. An idle rank asks the others, and low ranks ask first, so that one
//! survey serves all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::cause::counts;
use super::limits::{Limits, in_seconds};
use super::machine::plus;
use crate::Deadline;
use crate::lifeline::{Position, RankSet, Replica};

const GROUPS_SHOWN: usize = 8;
const STACKS_SHOWN: usize = 4;

/// When this rank last advanced, to within one sample.
pub struct Activity {
    counts: (u64, u64),
    since: Instant,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self {
            counts: (0, 0),
            since: now,
        }
    }

    pub fn sample(&mut self, step: u64, collectives: Option<u64>, now: Instant) {
        let counts = (step, collectives.unwrap_or(0));
        if counts != self.counts {
            *self = Self { counts, since: now };
        }
    }

    /// Leaves out a time in which the whole process did not run.
    pub fn excuse(&mut self, pause: Duration, now: Instant) {
        self.since = now.min(self.since + pause);
    }

    /// `None` until it has advanced at all.
    pub fn idle_since(&self) -> Option<Instant> {
        (self.counts != (0, 0)).then_some(self.since)
    }

    pub fn idle(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.since)
    }
}

pub struct Stall {
    pub report: String,
    /// The ranks whose stacks would tell the most.
    pub telling: RankSet,
    pub is_fatal: bool,
}

#[derive(Default)]
pub struct Surveys {
    number: u32,
    open: Option<(Instant, BTreeMap<u32, Position>)>,
    not_before: Option<Deadline>,
    /// The sum of all counts when the stall was reported.
    reported: Option<u64>,
}

fn threshold(limits: &Limits) -> Duration {
    limits.stall_report.min(limits.stall_timeout)
}

fn patience(limits: &Limits) -> Duration {
    (threshold(limits) / 2).clamp(Duration::from_millis(500), Duration::from_secs(2))
}

/// How long a rank stays idle before it asks.
fn turn(rank: u32, limits: &Limits) -> Duration {
    threshold(limits).saturating_add((patience(limits) * 2).mul_f64(f64::from(rank + 1).log2()))
}

impl Surveys {
    pub fn wake_at(&self, rank: u32, activity: &Activity, limits: &Limits) -> Deadline {
        match (&self.open, activity.idle_since()) {
            (Some((opened, _)), _) => plus(Deadline::At(*opened), patience(limits)),
            (None, Some(since)) => plus(Deadline::At(since), turn(rank, limits))
                .max(self.not_before.unwrap_or(Deadline::Now)),
            (None, None) => Deadline::Never,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Starts a survey, and gives its number.
    pub fn start(&mut self, here: Position, now: Instant) -> u32 {
        self.number = self.number.wrapping_add(1);
        self.open = Some((now, BTreeMap::from([(here.rank, here)])));
        self.number
    }

    /// Another rank is asking, so this one need not.
    pub fn stand_by(&mut self, rank: u32, origin: u32, limits: &Limits, now: Instant) {
        self.not_before = Some(plus(
            Deadline::At(now),
            turn(rank, limits).saturating_add(patience(limits) * 2),
        ));
        if origin < rank {
            self.open = None;
        }
    }

    pub fn take_answers(&mut self, number: u32, positions: Vec<Position>) {
        if let Some((_, answers)) = self.open.as_mut().filter(|_| number == self.number) {
            answers.extend(
                positions
                    .into_iter()
                    .map(|position| (position.rank, position)),
            );
        }
    }

    /// Closes the survey if all have answered or its time is up, and gives a stall that is news.
    pub fn conclude(&mut self, board: &Replica, limits: &Limits, now: Instant) -> Option<Stall> {
        let expected = board.joined().without(board.gone()).len() as usize;
        let (_, answers) = self.open.take_if(|(opened, answers)| {
            answers.len() >= expected || now - *opened >= patience(limits)
        })?;
        let idle = Duration::from_millis(answers.values().map(|position| position.idle_ms).min()?);
        // A checkpoint is expected to be slow, so it gets its own limit on top.
        let is_protected = answers.values().any(|position| position.is_protected);
        let timeout = limits.stall_timeout.saturating_add(if is_protected {
            limits.protect
        } else {
            Duration::ZERO
        });
        let next = [limits.stall_report, timeout]
            .into_iter()
            .filter_map(|limit| limit.checked_sub(idle))
            .fold(threshold(limits), Duration::min);
        self.not_before = Some(plus(Deadline::At(now), next + Duration::from_millis(10)));

        let total = answers.values().fold(0u64, |sum, at| {
            sum.wrapping_add(at.step)
                .wrapping_add(at.collectives.unwrap_or(0))
        });
        let is_fatal = idle >= timeout;
        if !is_fatal && (idle < limits.stall_report || self.reported.replace(total) == Some(total))
        {
            return None;
        }
        let (whereabouts, telling) = describe(&answers, board);
        let limit = if is_fatal { " (stall_timeout)" } else { "" };
        Some(Stall {
            report: format!(
                "no rank has advanced for {}{limit}: {whereabouts}",
                in_seconds(idle)
            ),
            telling,
            is_fatal,
        })
    }
}

/// Groups of ranks that are in one place, the odd ones out first.
fn describe(answers: &BTreeMap<u32, Position>, board: &Replica) -> (String, RankSet) {
    let mut places: BTreeMap<_, Vec<&Position>> = BTreeMap::new();
    for at in answers.values() {
        places
            .entry((at.step, at.collectives, &at.label, at.is_finished))
            .or_default()
            .push(at);
    }
    let mut groups: Vec<_> = places.into_values().collect();
    groups.sort_by_key(Vec::len);
    let left_out = groups
        .drain(groups.len().min(GROUPS_SHOWN).saturating_sub(1)..groups.len().saturating_sub(1))
        .flatten()
        .count();
    let largest = groups.last().into_iter();
    let telling = groups
        .iter()
        .take(STACKS_SHOWN - 1)
        .chain(largest)
        .map(|group| group[0].rank)
        .collect();

    let absent = board.joined().without(&answers.keys().copied().collect());
    let absences = [
        (absent.without(board.gone()), "no answer"),
        (absent.among(board.gone()), "finished and gone"),
    ];
    let mut parts: Vec<_> = absences
        .iter()
        .filter(|(ranks, _)| !ranks.is_empty())
        .map(|(ranks, why)| format!("{ranks}: {why}"))
        .collect();
    parts.extend(groups.iter().map(|group| describe_group(group)));
    parts.extend((left_out > 0).then(|| format!("{left_out} more ranks in other places")));
    (parts.join("; "), telling)
}

fn describe_group(group: &[&Position]) -> String {
    let (first, ranks) = (
        group[0],
        group.iter().map(|at| at.rank).collect::<RankSet>(),
    );
    let host = if group.iter().all(|at| at.host == first.host) {
        format!(" on {}", crate::text::one_line(&first.host))
    } else {
        String::new()
    };
    let place = match first.label.as_str() {
        _ if first.is_finished => ", finished".into(),
        "" => String::new(),
        label => format!(", in {label:?}"),
    };
    format!(
        "{ranks}{host}: {}{place}",
        counts(first.step, first.collectives)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(world_size: u32, place: impl Fn(u32) -> (u64, &'static str)) -> String {
        let position = |rank| {
            let (step, label) = place(rank);
            Position {
                rank,
                host: format!("node{}", rank / 8),
                step,
                label: label.into(),
                ..Position::default()
            }
        };
        describe(
            &(0..world_size).map(|rank| (rank, position(rank))).collect(),
            &Replica::default(),
        )
        .0
    }

    #[test]
    fn the_odd_rank_comes_first() {
        let text = report(1024, |rank| {
            if rank == 511 {
                (899, "load batch")
            } else {
                (900, "")
            }
        });
        assert_eq!(
            text,
            r#"rank 511 on node63: step 899, in "load batch"; ranks 0-510, 512-1023: step 900"#
        );
    }

    #[test]
    fn thousands_of_ranks_in_many_places_fit_on_a_screen() {
        let text = report(16_384, |rank| ((rank % 500).into(), ""));
        assert!(text.len() < 1000, "{text}");
        assert!(text.ends_with("more ranks in other places"), "{text}");
    }
}
