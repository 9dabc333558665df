//! Gathers a job's answers: over the lifeline, and straight from each rank on this host that it
//! misses. It ends in bounded time whatever the ranks do.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::client::Process;
use super::jobs::{self, Job};
use super::observe;
use super::protocol::{LONGEST_SAMPLING, QUERY_PATIENCE, Question, Reply, Request, Roster};
use crate::calls::Records;
use crate::diagnose::{Absence, Course, Evidence, Item, Phase, Progress, Silence, Status, counts};
use crate::inspect::Native;
use crate::lifeline::RankSet;
use crate::os::process;
use crate::rank::{self, Rank};
use crate::{Deadline, Error, Result};

/// A request may wait for one round to end, and then for its own.
const PATIENCE: Duration = QUERY_PATIENCE.saturating_mul(3);
/// A socket closes when its process gets a lifeline, or goes from one guard to the next.
const TRIES: u32 = 3;
const CALLS_AT_ONCE: usize = 64;
/// A job that has advanced lately is watched for this long at most, or for `LOOKS` looks.
const WATCH: Duration = Duration::from_millis(500);
const LOOKS: u32 = 3;
const LATELY: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(60);
const BETWEEN_RECORDS: Duration = Duration::from_millis(200);
/// Well within a rank's lease.
const RENEWAL: Duration = Duration::from_secs(1);

/// Which job to ask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The one that this process is in. With no guard open, this process alone.
    #[default]
    Own,
    /// This user's only job on this host.
    Only,
    /// That of this rank, or of the ranks under this launcher.
    Pid(u32),
}

/// What to ask, and whom.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The job.
    pub target: Target,
    /// Give the native frames of running threads too, for the ranks on this host. They are sent a
    /// signal, so one that has just entered `poll` or `nanosleep` may return early.
    pub native: bool,
    /// Sample every rank for this long, from 1 to 600 s, to find a slow one. The caller's own job
    /// can be sampled only from another thread than the main one.
    pub sample: Option<Duration>,
}

impl Options {
    /// Whether the job can be sampled for that long.
    pub(crate) fn can_sample(span: Duration) -> bool {
        (RENEWAL..=LONGEST_SAMPLING).contains(&span)
    }
}

/// Where every rank of a job is. Fails with `Unavailable` if there is no such job, and with
/// `Invalid` if there are several, or if it cannot be sampled as asked.
pub fn ask(options: &Options) -> Result<Status> {
    let is_trainer = process::thread_id() == i64::from(std::process::id());
    let (find, watches): (&dyn Fn() -> _, _) = match options.target {
        // The job cannot advance while its trainer is here.
        Target::Own => (&jobs::own, !is_trainer),
        Target::Only => (&|| jobs::find(None).map(Some), true),
        Target::Pid(pid) => (&move || jobs::find(Some(pid)).map(Some), true),
    };
    let native = options.native;
    let sampled = match options.sample {
        None => None,
        Some(span) if !Options::can_sample(span) => {
            let why = format!("the time to sample is {span:?}; give from 1 to 600 s");
            return Err(Error::invalid(why));
        }
        Some(_) if !watches => {
            return Err(Error::invalid(
                "the job cannot advance while its main thread samples it; ask from another thread",
            ));
        }
        Some(span) => {
            let why = "this process has no job to sample; open a guard, or give a pid";
            let job = find()?.ok_or(Error::fixed(crate::Status::Unavailable, why))?;
            Some(sample(&job, span, native))
        }
    };
    let Some((job, mut evidence)) = first_look(find, Question::Stacks, native)? else {
        return Ok(Status::new(alone(native)));
    };
    if let Some(sampled) = sampled {
        (evidence.advancing, evidence.pace) = (sampled.advancing, sampled.pace);
    } else if watches && may_be_advancing(&evidence) {
        evidence.advancing = watch(&job, &evidence);
    }
    if !evidence.advancing.covers(evidence.world_size) && !evidence.has_silent_ranks() {
        let before = Round::ask(&job, Question::Calls, Deadline::Never).conclude(&job);
        evidence.calls = follow_calls(&job, before).calls;
        // The ranks may have come to their calls since their stacks were read.
        if evidence.waits().is_some() {
            evidence = with_new_stacks(&job, evidence, native);
        }
    }
    Ok(Status::new(evidence))
}

/// Who waits for whom in this process's job. It has stacks if asked to, or if the finding is proven.
/// It takes seconds if a rank is silent. `None` once the guard has ended, or if it cannot be asked.
pub fn examine(with_stacks: bool) -> Option<Status> {
    look_inward(with_stacks).ok()?
}

fn look_inward(with_stacks: bool) -> Result<Option<Status>> {
    let Some((job, before)) = first_look(&jobs::own, Question::Calls, false)? else {
        return Ok(None);
    };
    let mut evidence = follow_calls(&job, before);
    if with_stacks || evidence.waits().is_some_and(|it| it.is_proven) {
        evidence = with_new_stacks(&job, evidence, false);
    }
    Ok(Some(Status::new(evidence)))
}

fn first_look(
    find: &dyn Fn() -> Result<Option<Job>>,
    question: Question,
    native: bool,
) -> Result<Option<(Job, Evidence)>> {
    let mut tries = 1..;
    loop {
        let Some(job) = find()? else { return Ok(None) };
        let round = Round::ask(&job, question, Deadline::Never);
        if !round.was_hung_up_on || tries.next() >= Some(TRIES) {
            let evidence = round.with_native(&job, native).conclude(&job);
            return Ok(Some((job, evidence)));
        }
    }
}

/// Asks for the records again, as only a call that is in both rounds counts as a wait.
fn follow_calls(job: &Job, before: Evidence) -> Evidence {
    let records = before.records();
    if records.parts().next().is_none() || before.has_silent_ranks() {
        return before;
    }
    std::thread::sleep(BETWEEN_RECORDS);
    let mut now = Round::ask(job, Question::Calls, Deadline::Never).conclude(job);
    now.calls = Some(now.calls_since(&records));
    now
}

/// Who advances during `span`, and at what pace. It stops early if a rank is silent.
fn sample(job: &Job, span: Duration, native: bool) -> Evidence {
    let renew = || {
        let mut round = Round::ask(job, Question::Sample, Deadline::Never);
        if native {
            round.call(job.0.iter(), Request::NativeSample);
        }
        round.conclude(job)
    };
    // The first count of collectives may be seconds old.
    let mut round = renew();
    std::thread::sleep(2 * PAUSE);
    let (started, mut course) = (Instant::now(), Course::default());
    let mut elapsed = Duration::ZERO;
    while !round.has_silent_ranks() && !round.answered().is_empty() {
        elapsed = started.elapsed();
        round = renew();
        course.add(&round);
        if elapsed >= span {
            break;
        }
        std::thread::sleep(RENEWAL.min(span.saturating_sub(started.elapsed())));
    }
    if elapsed < span {
        return Evidence::default();
    }
    let ask = |question| Round::ask(job, question, Deadline::Never).conclude(job);
    let profiles = ask(Question::Profile(elapsed.as_millis() as u32));
    let mut pace = course.pace(&profiles, elapsed, &Records::default());
    // Only the records tell apart the stages of a pipeline that run the same code.
    if pace.slow().is_some() {
        pace = course.pace(&profiles, elapsed, &ask(Question::Calls).records());
    }
    Evidence {
        advancing: course.advancing(),
        pace: Some(pace),
        ..Evidence::default()
    }
}

/// Keeps only what the ranks cannot say again.
fn with_new_stacks(job: &Job, earlier: Evidence, native: bool) -> Evidence {
    let round = Round::ask(job, Question::Stacks, Deadline::Never);
    Evidence {
        advancing: earlier.advancing,
        calls: earlier.calls,
        pace: earlier.pace,
        ..round.with_native(job, native).conclude(job)
    }
}

/// A process with no guard looks at itself.
fn alone(native: bool) -> Evidence {
    let rank = rank::detect().unwrap_or_else(|_| Rank::alone());
    let world_size = rank.world_size.unwrap_or(rank.rank + 1);
    let mut round = Round::new(world_size, Deadline::Never);
    let items = observe::items(if native {
        Native::All
    } else {
        Native::Sleeping
    });
    let items = items
        .into_iter()
        .chain([Item::Progress(Progress::default())]);
    (round.evidence).add(items.map(|item| (item.to_bytes(), RankSet::of(rank.rank))));
    round.conclude(&Job(Vec::new()))
}

/// This process's stacks, with what its guard knows, and no word of the other ranks.
pub fn of_this_rank(rank: &Rank, known: Vec<Item>) -> Status {
    let mut evidence = Evidence {
        world_size: rank.world_size.unwrap_or(rank.rank + 1),
        ..Evidence::default()
    };
    let items = observe::items(Native::Sleeping).into_iter().chain(known);
    evidence.add(items.map(|item| (item.to_bytes(), RankSet::of(rank.rank))));
    Status::new(evidence)
}

/// One question, put to a whole job.
struct Round {
    evidence: Evidence,
    roster: Option<Roster>,
    deadline: Deadline,
    /// The ranks on this host that have had their chance.
    silent: RankSet,
    was_hung_up_on: bool,
}

impl Round {
    fn new(world_size: u32, deadline: Deadline) -> Self {
        Self {
            evidence: Evidence {
                world_size,
                ..Evidence::default()
            },
            roster: None,
            deadline,
            silent: RankSet::default(),
            was_hung_up_on: false,
        }
    }

    fn ask(job: &Job, question: Question, deadline: Deadline) -> Self {
        let mut round = Self::new(job.world_size(), deadline);
        let mut likeliest: Vec<_> = job.0.iter().collect();
        likeliest.sort_by_key(|process| process.identity().run == 0);
        for process in likeliest
            .into_iter()
            .filter(|it| it.halt().is_none())
            .take(2)
        {
            if round.roster.is_none() {
                round.call([process].into_iter(), Request::Job(question));
            }
        }
        let answered = round.evidence.answered();
        let missed = job
            .0
            .iter()
            .filter(|it| !answered.contains(it.identity().rank));
        round.call(missed, Request::Process(question));
        round
    }

    fn with_native(mut self, job: &Job, native: bool) -> Self {
        if native {
            self.call(job.0.iter(), Request::Native);
        }
        self
    }

    /// What these processes say replaces what is known of them.
    fn call<'a>(&mut self, processes: impl Iterator<Item = &'a Process>, request: Request) {
        let may_answer = |it: &&Process| !self.silent.contains(it.identity().rank);
        let processes = processes
            .filter(may_answer)
            .filter(|it| it.halt().is_none());
        let (mut items, mut replaced) = (Vec::new(), RankSet::default());
        for some in processes.collect::<Vec<_>>().chunks(CALLS_AT_ONCE) {
            let deadline = Deadline::after(PATIENCE).min(self.deadline);
            let calls: Vec<_> = some.iter().map(|process| process.call(request)).collect();
            for (process, call) in some.iter().zip(calls) {
                let rank = RankSet::of(process.identity().rank);
                match call.and_then(|call| call.reply(deadline)) {
                    Ok(Reply {
                        items: more,
                        roster,
                    }) => {
                        items.extend(more);
                        replaced.absorb(&rank);
                        self.roster = self.roster.take().or(roster);
                    }
                    Err(why) => self.note_failure(&rank, &why),
                }
            }
        }
        self.evidence.forget(&replaced);
        self.evidence.add(items);
    }

    fn note_failure(&mut self, rank: &RankSet, why: &io::Error) {
        self.silent.absorb(rank);
        self.was_hung_up_on |= why.kind() != ErrorKind::WouldBlock;
    }

    /// Accounts for every rank that has not answered.
    fn conclude(self, job: &Job) -> Evidence {
        let mut evidence = self.evidence;
        let mut missing = RankSet::all(evidence.world_size).without(&evidence.answered());
        let is_missing = |process: &&Process| missing.contains(process.identity().rank);
        let reason = |process: &Process| {
            let nothing = || {
                Some(format!(
                    "process {} is there, and is not stopped",
                    process.pid?
                ))
            };
            let why = Silence::Silent(process.halt().or_else(nothing));
            (RankSet::of(process.identity().rank), why)
        };
        let mut reasons: Vec<_> = job.0.iter().filter(is_missing).map(reason).collect();
        reasons.extend(match self.roster {
            Some(Roster {
                joined,
                finished,
                lost,
            }) => vec![
                (lost, Silence::Lost),
                (finished, Silence::Finished),
                (joined, Silence::Silent(None)),
                (missing.clone(), Silence::NotJoined),
            ],
            None => vec![(missing.clone(), Silence::OutOfReach)],
        });
        for (ranks, why) in reasons {
            let ranks = ranks.among(&missing);
            missing = missing.without(&ranks);
            (evidence.absences).extend((!ranks.is_empty()).then_some(Absence { ranks, why }));
        }
        evidence
    }
}

fn may_be_advancing(evidence: &Evidence) -> bool {
    let is_counted = |(item, _): &(Item, _)| matches!(item, Item::CallCount(_));
    (evidence.has_begun() && evidence.idle() < Some(LATELY)
        || evidence.items.iter().any(is_counted))
        && evidence
            .progress()
            .any(|(at, _)| at.phase == Phase::Running)
        && !evidence.has_silent_ranks()
}

/// The ranks that are seen to advance.
fn watch(job: &Job, first: &Evidence) -> RankSet {
    let (mut last, end, mut looks) = (counts(first), Deadline::after(WATCH), 1..);
    // The first count of collectives may be seconds old, so it has to change twice.
    let mut signs: BTreeMap<u32, u32> = last.keys().map(|&rank| (rank, 0)).collect();
    let is_enough = |signs: u32| signs >= 2;
    loop {
        std::thread::sleep(PAUSE);
        let round = Round::ask(job, Question::Progress, Deadline::after(QUERY_PATIENCE));
        for (rank, now) in counts(&round.evidence) {
            if let Some((before, signs)) = last.insert(rank, now).zip(signs.get_mut(&rank)) {
                let [steps, collectives, calls] = [0, 1, 2].map(|at| now[at] != before[at]);
                *signs += 2 * u32::from(steps || calls) + u32::from(collectives);
            }
        }
        if (looks.next() >= Some(LOOKS) && end.has_passed())
            || signs.values().copied().all(is_enough)
        {
            signs.retain(|_, signs| is_enough(*signs));
            return signs.into_keys().collect();
        }
    }
}
