//! Finds the one job on this host that is meant, or says why there is not exactly one.

use super::address::Address;
use super::client::Process;
use super::processes;
use crate::os::process;
use crate::{Error, Result, Status, text};

/// A job's processes on this host, the lowest rank first. There is at least one.
#[derive(Clone, Debug)]
pub struct Job(pub Vec<Process>);

impl Job {
    pub fn world_size(&self) -> u32 {
        let identities = self.0.iter().map(Process::identity);
        let sizes = identities.map(|it| it.world_size.max(it.rank.saturating_add(1)));
        sizes.max().unwrap_or(1)
    }

    fn pids(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter_map(|process| process.pid)
    }

    fn takes(&self, process: &Process) -> bool {
        let (new, first) = (process.identity(), self.0[0].identity());
        let is_same = match new.run {
            0 => new.launch == first.launch && new.world_size != 1,
            run => run == first.run,
        };
        is_same
            && new.world_size == first.world_size
            && self.0.iter().all(|it| it.identity().rank != new.rank)
    }

    /// Whether it is one guarded process that has started the other's ranks.
    fn launches(&self, other: &Self) -> bool {
        let is_above = |own| {
            other
                .pids()
                .any(|it| it != own && processes::is_under(it, own))
        };
        self.world_size() == 1 && other.world_size() > 1 && self.pids().any(is_above)
    }

    fn describe(&self) -> String {
        let (here, all) = (self.0.len(), self.world_size());
        let ranks = match all {
            1 => "one process".to_owned(),
            _ => format!("{all} ranks, {here} of them here"),
        };
        match self.pids().next() {
            Some(pid) => {
                let name = text::one_line(&processes::name(pid));
                format!("\n  unhang status --pid {pid:<8} # {name}, {ranks}")
            }
            None => format!("\n  # in another pid namespace, {ranks}"),
        }
    }
}

fn unavailable(message: String) -> Error {
    Error::new(Status::Unavailable, message)
}

/// The jobs of the users that `is_wanted` takes.
fn all(is_wanted: impl Fn(u32) -> bool) -> Result<Vec<Job>> {
    let addresses = Address::all()
        .map_err(|why| unavailable(format!("cannot list the sockets in /proc/net/unix: {why}")))?;
    let mut addresses: Vec<_> = addresses
        .into_iter()
        .filter(|it| is_wanted(it.user))
        .collect();
    addresses.sort_by_key(|address| address.identity.run == 0);
    let mut jobs = Vec::<(u32, Job)>::new();
    for address in addresses {
        let Some(process) = Process::at(address) else {
            continue;
        };
        let is_its = |(user, job): &&mut (u32, Job)| *user == address.user && job.takes(&process);
        match jobs.iter_mut().find(is_its) {
            Some((_, job)) => job.0.push(process),
            None => jobs.push((address.user, Job(vec![process]))),
        }
    }
    let sorted = |(_, mut job): (u32, Job)| {
        job.0.sort_by_key(|process| process.identity().rank);
        job
    };
    Ok(jobs.into_iter().map(sorted).collect())
}

/// The job in which this very process is.
pub fn own() -> Result<Option<Job>> {
    let jobs = all(|user| user == process::user_id())?;
    let is_own = |job: &Job| job.pids().any(|pid| pid == std::process::id());
    Ok(jobs.into_iter().find(is_own))
}

/// This user's job, or that of the rank or launcher `pid`.
pub fn find(pid: Option<u32>) -> Result<Job> {
    let me = process::user_id();
    let mut jobs = all(|user| user == me || (me == 0 && pid.is_some()))?;
    if let Some(pid) = pid {
        let has_it = |job: &Job| job.pids().any(|it| it == pid);
        let own = jobs.iter().find(|job| has_it(job)).cloned();
        jobs.retain(|job| match &own {
            Some(own) => has_it(job) || own.launches(job),
            None => job.pids().any(|it| processes::is_under(it, pid)),
        });
    }
    let is_launcher = |job: &Job| jobs.iter().any(|other| job.launches(other));
    match &jobs
        .iter()
        .filter(|job| !is_launcher(job))
        .collect::<Vec<_>>()[..]
    {
        [] => Err(unavailable(why_none(pid, me))),
        [job] => Ok((*job).clone()),
        several => Err(Error::invalid(format!(
            "there are {} jobs {}; choose one:{}",
            several.len(),
            pid.map_or("on this host".into(), |pid| format!("under process {pid}")),
            several.iter().map(|job| job.describe()).collect::<String>()
        ))),
    }
}

fn why_none(pid: Option<u32>, me: u32) -> String {
    const CURE: &str = "start the job with `unhang run`, or give it a guard";
    if let Some(pid) = pid {
        match processes::user(pid) {
            None => return format!("there is no process {pid} on this host"),
            Some(user) if user != me && me != 0 => {
                return format!("process {pid} is user {user}'s; only that user and root may ask");
            }
            Some(_) => {}
        }
    }
    let is_meant = |&it: &u32| match pid {
        Some(pid) => processes::is_under(it, pid),
        None => processes::user(it) == Some(me),
    };
    let mut meant = processes::all().into_iter().filter(is_meant);
    match (meant.find(|&it| processes::has_guard(it)), pid) {
        (Some(rank), _) if processes::is_in_another_network(rank) => format!(
            "process {rank} has a guard, but in another network namespace; ask from its container"
        ),
        (Some(rank), _) => format!(
            "process {rank} has a guard that cannot be asked, probably of an older release of unhang; start the job with this command's release"
        ),
        (None, Some(pid)) => format!(
            "process {pid} ({}) is not a rank with an open guard, and has none under it; {CURE}",
            text::one_line(&processes::name(pid))
        ),
        (None, None) => format!("no job of this user's has an open guard on this host; {CURE}"),
    }
}
