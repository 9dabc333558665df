//! Gathers a job's answers: over the lifeline, and straight from each rank on this host that it
//! misses. It ends in bounded time whatever the ranks do.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::Duration;

use super::client::Process;
use super::jobs::{self, Job};
use super::observe;
use super::protocol::{QUERY_PATIENCE, Question, Reply, Request, Roster};
use crate::diagnose::{Absence, Evidence, Item, Phase, Progress, Silence, Status};
use crate::inspect::Native;
use crate::lifeline::RankSet;
use crate::os::process;
use crate::rank::{self, Rank};
use crate::{Deadline, Result};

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
}

/// Where every rank of a job is. Fails with `Unavailable` if there is no such job, and with
/// `Invalid` if there are several.
pub fn ask(options: &Options) -> Result<Status> {
    let is_trainer = process::thread_id() == i64::from(std::process::id());
    let (find, watches): (&dyn Fn() -> _, _) = match options.target {
        // The job cannot advance while its trainer is here.
        Target::Own => (&jobs::own, !is_trainer),
        Target::Only => (&|| jobs::find(None).map(Some), true),
        Target::Pid(pid) => (&move || jobs::find(Some(pid)).map(Some), true),
    };
    let evidence = gather(find, options.native, watches)?;
    Ok(Status::new(
        evidence.unwrap_or_else(|| alone(options.native)),
    ))
}

/// For a report. `None` once this process's guard has ended.
pub fn of_own_job() -> Result<Option<Status>> {
    Ok(gather(&jobs::own, false, false)?.map(Status::new))
}

fn gather(
    find: &dyn Fn() -> Result<Option<Job>>,
    native: bool,
    watches: bool,
) -> Result<Option<Evidence>> {
    let mut tries = 1..;
    loop {
        let Some(job) = find()? else { return Ok(None) };
        let mut round = Round::ask(&job, Question::Stacks, Deadline::Never);
        if round.was_hung_up_on && tries.next() < Some(TRIES) {
            continue;
        }
        if native {
            round.call(job.0.iter(), Request::Native);
        }
        let mut evidence = round.conclude(&job);
        if watches && may_be_advancing(&evidence) {
            evidence.advancing = watch(&job, &evidence);
        }
        return Ok(Some(evidence));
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
    let is_silent = |absence: &Absence| matches!(absence.why, Silence::Silent(_));
    evidence.has_begun()
        && evidence.idle() < Some(LATELY)
        && evidence
            .progress()
            .any(|(at, _)| at.phase == Phase::Running)
        && !evidence.absences.iter().any(is_silent)
}

/// The ranks that are seen to advance.
fn watch(job: &Job, first: &Evidence) -> RankSet {
    let counts = |evidence: &Evidence| -> BTreeMap<u32, (u64, Option<u64>)> {
        let all = evidence.progress();
        all.flat_map(|(at, ranks)| ranks.iter().map(|rank| (rank, (at.step, at.collectives))))
            .collect()
    };
    let (mut last, end, mut looks) = (counts(first), Deadline::after(WATCH), 1..);
    // The first count of collectives may be seconds old, so it has to change twice.
    let mut signs: BTreeMap<u32, u32> = last.keys().map(|&rank| (rank, 0)).collect();
    let is_enough = |signs: u32| signs >= 2;
    loop {
        std::thread::sleep(PAUSE);
        let round = Round::ask(job, Question::Progress, Deadline::after(QUERY_PATIENCE));
        for (rank, now) in counts(&round.evidence) {
            if let Some((before, signs)) = last.insert(rank, now).zip(signs.get_mut(&rank)) {
                *signs += 2 * u32::from(now.0 != before.0) + u32::from(now.1 != before.1);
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
