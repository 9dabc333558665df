//! A status for a person: the verdict, then a row for each place, the odd ranks first.
//!
//! It fits a few screens however large the job is, and no name in it can drive a terminal.

use std::collections::BTreeMap;
use std::time::Duration;

use unicode_width::UnicodeWidthStr;

use super::evidence::{Silence, union};
use super::finding::Kind;
use super::fold;
use super::item::{Phase, Progress, Threads, stage_name};
use super::status::Status;
use crate::calls::CallState;
use crate::inspect::State;
use crate::lifeline::RankSet;
use crate::text::{in_seconds, one_line};

const ROWS_SHOWN: usize = 40;
const REMARKS_SHOWN: usize = 4;
const DEAD_SHOWN: usize = 4;
const WIDTH: usize = 120;
const WIDEST_NAME: usize = 36;
/// A shorter pause is an ordinary step.
const STUCK: Duration = Duration::from_secs(10);

/// Threads that have one role and one folded stack.
pub(super) struct Row<'a> {
    pub phrases: Vec<String>,
    pub ranks: RankSet,
    threads: Vec<&'a (Threads, RankSet)>,
}

impl Status {
    /// The text for a person. Unless `is_full`, it folds libraries' frames and threads.
    pub fn to_text(&self, is_full: bool) -> String {
        let verdict = self.verdict().map(|line| one_line(&line)).join("\n");
        let (mut rows, hidden) = self.rows(is_full);
        let shown = if is_full { usize::MAX } else { ROWS_SHOWN };
        // The last crowd is what the odd ranks are compared with, so it stays.
        let crowd = rows.iter().rposition(|row| row.threads[0].0.is_trainer());
        let (count, mut index) = (rows.len(), 0..);
        rows.retain(|_| {
            index
                .next()
                .is_some_and(|at| at < shown || Some(at) == crowd)
        });

        let absences = || self.evidence.absences.iter();
        let finished = absences().find(|it| it.why == Silence::Finished);
        let mut table: Vec<_> = (absences()
            .filter(|&it| Some(it) != finished)
            .chain(finished))
        .map(|it| (it.ranks.to_string(), vec![], vec![absence(&it.why)]))
        .collect();
        let mut dead = Vec::from_iter(self.dead_threads());
        let cells = |row: &Row| {
            let theirs = dead.extract_if(.., |(_, ranks)| !ranks.among(&row.ranks).is_empty());
            let theirs =
                Vec::from_iter(theirs)
                    .into_iter()
                    .take(if is_full { shown } else { DEAD_SHOWN });
            let theirs = theirs.map(|(it, ranks)| {
                let who = format!("{ranks}, thread {}", it.name);
                (
                    who,
                    Vec::from_iter(it.place.clone()),
                    vec![format!("died of {}", it.error)],
                )
            });
            let own = (self.who(row), row.phrases.clone(), self.remarks(row));
            [own].into_iter().chain(theirs)
        };
        let at = table.len() - usize::from(finished.is_some());
        table.splice(at..at, rows.iter().flat_map(cells));

        let gaps = self.gaps().take(shown.min(ROWS_SHOWN));
        let mut notes: Vec<_> = gaps.map(|(gap, ranks)| format!("{ranks}: {gap}")).collect();
        let lacks_frames = |row: &Row| {
            row.phrases.is_empty() && row.threads.iter().any(|it| it.0.state == State::Running)
        };
        if rows.iter().any(lacks_frames) || self.slow().is_some_and(|it| it.stack.is_empty()) {
            notes.push("--native shows the frames of running threads, on their own host.".into());
        }
        if count > rows.len() {
            notes.push(format!("--full shows {} more places.", count - rows.len()));
        }
        if hidden > 0 {
            let threads = counted(hidden, "more thread");
            notes.push(format!(
                "--full shows {threads}, with only libraries' frames."
            ));
        }
        let notes: String = notes.iter().map(|note| one_line(note) + "\n").collect();
        let parts = [verdict + "\n", lay_out(&table, is_full), notes];
        let parts: Vec<_> = parts.into_iter().filter(|it| !it.is_empty()).collect();
        parts.join("\n")
    }

    /// The job in one line, and the finding in another. They are not escaped.
    pub(super) fn verdict(&self) -> [String; 2] {
        let evidence = &self.evidence;
        let mut parts = Vec::from_iter(self.program().map(str::to_owned));
        let ranks = counted(evidence.world_size.into(), "rank");
        parts.push(match &self.hosts().collect::<Vec<_>>()[..] {
            _ if !evidence.answered().covers(evidence.world_size) => ranks,
            [(host, _)] => format!("{ranks} on {host}"),
            hosts => format!("{ranks} on {} hosts", hosts.len()),
        });
        parts.extend(self.usual_progress().and_then(counts));
        let state = match evidence.idle() {
            _ if !evidence.advancing.is_empty() => ": advancing".to_owned(),
            None => String::new(),
            Some(idle) if !evidence.has_begun() => format!(": no step in {}", in_seconds(idle)),
            Some(idle) if idle >= STUCK => format!(": stuck for {}", in_seconds(idle)),
            Some(idle) => format!(": last advanced {} ago", in_seconds(idle)),
        };
        let mut summary = self.finding.summary.clone();
        if self.finding.kind == Kind::Unknown && !self.odd.is_empty() {
            summary += &format!("; look first at {}", self.odd);
        }
        [parts.join(", ") + &state, summary]
    }

    fn usual_progress(&self) -> Option<&Progress> {
        let all = self.evidence.progress();
        let usual = all.max_by_key(|(at, ranks)| (ranks.len(), *at));
        usual.map(|(at, _)| at)
    }

    /// The rows in the groups' order, and how many threads are in none of them.
    pub(super) fn rows(&self, is_full: bool) -> (Vec<Row<'_>>, u64) {
        let awaited = self.evidence.awaited();
        let (mut rows, mut places, mut hidden) = (Vec::new(), BTreeMap::new(), 0);
        for group in &self.groups {
            let phrases = fold::phrases(&group.stack, is_full);
            for found @ (threads, ranks) in &group.threads {
                if !is_full && !group.tells(threads, &awaited) {
                    hidden += u64::from(threads.count) * u64::from(ranks.len());
                    continue;
                }
                let role = (&threads.process, threads.is_main, &threads.works_for);
                let index = *places.entry((role, phrases.clone())).or_insert(rows.len());
                if index == rows.len() {
                    rows.push(Row {
                        phrases: phrases.clone(),
                        ranks: RankSet::default(),
                        threads: Vec::new(),
                    });
                }
                rows[index].ranks.absorb(ranks);
                rows[index].threads.push(found);
            }
        }
        (rows, hidden)
    }

    fn who(&self, row: &Row) -> String {
        let is_theirs = |(_, ranks): &(_, &RankSet)| row.ranks.without(ranks).is_empty();
        let host = self
            .hosts()
            .find(is_theirs)
            .filter(|_| self.hosts().nth(1).is_some());
        let host = host.map(|(name, _)| format!(" on {name}"));
        let ranks = format!("{}{}", row.ranks, host.unwrap_or_default());
        [vec![ranks], row.role()].concat().join(", ")
    }

    /// What the row's threads are doing. A remark that holds for only some ranks names them.
    pub(super) fn remarks(&self, row: &Row) -> Vec<String> {
        let doings = row.threads.iter().map(|(it, ranks)| (doing(it), ranks));
        let mut remarks = by_ranks(doings, &row.ranks);
        if row.threads[0].0.is_trainer() {
            let usual = self.usual_progress().and_then(counts);
            let is_advancing = !self.evidence.advancing.is_empty();
            let standings = self.evidence.progress().map(|(at, ranks)| {
                let counts = counts(at).or(usual.as_ref().map(|_| "step 0".into()));
                let unusual = counts.filter(|it| Some(it) != usual.as_ref() && !is_advancing);
                (standing(at, unusual), ranks)
            });
            remarks.extend(by_ranks(standings, &row.ranks));
            let sides = self.waits().into_iter().flat_map(|it| &it.sides);
            let blocked = sides.filter(|side| side.call.state == CallState::Blocked);
            let calls = blocked.map(|side| (format!("in {}", side.name()), &side.ranks));
            remarks.extend(by_ranks(calls, &row.ranks));
        }
        remarks
    }
}

impl Row<'_> {
    /// Which of a rank's processes and threads these are. Nothing stands for its main thread.
    pub fn role(&self) -> Vec<String> {
        let (first, lowest) = (&self.threads[0].0, self.ranks.iter().next().unwrap_or(0));
        let on_one_rank = self.threads.iter().filter(|it| it.1.contains(lowest));
        let count: u64 = on_one_rank.map(|it| u64::from(it.0.count)).sum();
        let threads = match &first.works_for {
            _ if first.is_main => None,
            Some(of) if count == 1 => Some(stage_name(of)),
            Some(of) => Some(format!("{count} threads of {}", stage_name(of))),
            None if count == 1 => Some(format!("thread {}", first.name)),
            None => Some(format!("{count} threads")),
        };
        first.process.iter().cloned().chain(threads).collect()
    }
}

fn by_ranks<'a>(all: impl Iterator<Item = (String, &'a RankSet)>, of: &RankSet) -> Vec<String> {
    let mut merged = BTreeMap::<_, RankSet>::new();
    for (remark, ranks) in all.filter(|(remark, _)| !remark.is_empty()) {
        merged.entry(remark).or_default().absorb(&ranks.among(of));
    }
    let mut merged: Vec<_> = merged.into_iter().filter(|it| !it.1.is_empty()).collect();
    merged.sort_by_key(|(_, ranks)| ranks.len());
    let rest = merged.split_off(merged.len().min(REMARKS_SHOWN));
    let rest = Some(union(rest.iter().map(|it| &it.1))).filter(|it| !it.is_empty());
    let named = |(remark, ranks)| match ranks == *of {
        true => remark,
        false => format!("{remark} ({ranks})"),
    };
    let rest = rest.map(|ranks| format!("otherwise on {ranks}"));
    merged.into_iter().map(named).chain(rest).collect()
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn counts(at: &Progress) -> Option<String> {
    let step = (at.step > 0).then(|| format!("step {}", at.step));
    let collectives = at.collectives.filter(|&count| count > 0);
    let collectives = collectives.map(|count| counted(count, "collective"));
    step.into_iter()
        .chain(collectives)
        .reduce(|a, b| a + ", " + &b)
}

fn standing(at: &Progress, counts: Option<String>) -> String {
    let parts = [
        counts,
        (!at.label.is_empty()).then(|| format!("in \"{}\"", at.label)),
        at.is_protected.then(|| "in a protected section".into()),
        (at.phase == Phase::Finished).then(|| "finished".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn doing(threads: &Threads) -> String {
    let sleep = threads.sleeps_in.as_ref().map(|call| match &call.file {
        _ if call.name.contains(' ') => format!("in a {}", call.name),
        Some(file) => format!("in {}() of {file}", call.name),
        None => format!("in {}()", call.name),
    });
    let wait = threads.waits_for.as_ref();
    let state = match threads.state {
        State::Running => Some("running"),
        State::Uninterruptible => Some("uninterruptible"),
        State::Stopped => Some("stopped"),
        State::Exited => Some("exited"),
        State::Sleeping | State::Unknown => None,
    };
    let parts = [
        match wait {
            Some(_) if threads.waits_for == threads.works_for => Some("idle".into()),
            Some(it) => Some(format!("waits for {}", stage_name(it))),
            None => sleep,
        },
        state.map(str::to_owned),
        threads.holds_gil.then(|| "holds the GIL".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub(super) fn absence(why: &Silence) -> String {
    match why {
        Silence::Silent(Some(why)) => return format!("no answer: {why}"),
        Silence::Silent(None) => "no answer",
        Silence::NotJoined => "not on this host, and not on the lifeline",
        Silence::OutOfReach => "not on this host, and there is no lifeline to ask by",
        Silence::Lost => "lost",
        Silence::Finished => "finished",
    }
    .to_owned()
}

/// Names on the left. A stack that is too long for its line goes on below, between its frames.
fn lay_out(table: &[(String, Vec<String>, Vec<String>)], is_full: bool) -> String {
    let widths = table.iter().map(|(who, ..)| one_line(who).width());
    let indent = widths.filter(|&it| it <= WIDEST_NAME).max().unwrap_or(6) + 2;
    let mut text = String::new();
    for (who, phrases, remarks) in table {
        let frames = phrases.iter().enumerate();
        let frames = frames.map(|(at, it)| (if at == 0 { "" } else { " > " }, it, is_full));
        let remarks = remarks.iter().enumerate();
        let remarks = remarks.map(|(at, it)| (if at == 0 { "   " } else { "; " }, it, false));
        let mut line = one_line(who);
        for (at, (joint, piece, stands_alone)) in frames.chain(remarks).enumerate() {
            let piece = one_line(piece);
            let is_too_long = match at {
                0 => line.width() + 2 > indent,
                _ => stands_alone || line.width() + joint.len() + piece.width() > WIDTH,
            };
            if is_too_long {
                text += &(std::mem::take(&mut line) + "\n");
            }
            line += &match at == 0 || is_too_long {
                true => " ".repeat(indent - line.width()) + joint.trim_start_matches([' ', ';']),
                false => joint.to_owned(),
            };
            line += &piece;
        }
        text += &(line + "\n");
    }
    text
}
