//! The guard that a trainer holds.

use std::sync::{Arc, Mutex};

use super::adoption;
use super::connection::Meeting;
use super::current::{self, Outcome, Step};
use super::job::{self, Job};
use super::member::Member;
use super::options::{Failure, Options, Rendezvous};
use super::section::{Protection, Section};
use super::settings::{Settings, is_disabled};
use crate::lifeline::Directory;
use crate::os::fork::Origin;
use crate::rank::Rank;
use crate::sync::plain::lock;
use crate::{Deadline, Error, Result, Status};

/// Wraps the life of a process group, and runs its `clean` or its `abort` hook, never both.
///
/// Leave it with [`finish`](Self::finish) or [`fail`](Self::fail). Dropping it in a panic fails it.
/// Dropping it otherwise counts as finished, and runs no hook.
pub struct Guard {
    /// Taken only to leak it, in a forked child.
    inner: Option<Inner>,
    origin: Origin,
}

struct Inner {
    member: Arc<Member>,
    /// `None` under `UNHANG_DISABLE`.
    job: Mutex<Option<Arc<Job>>>,
}

impl Guard {
    /// Enters a guard. It joins one that is open, and disarms one that has failed.
    pub fn new(mut options: Options) -> Result<Self> {
        let rendezvous = options.rendezvous.take();
        if is_disabled()? {
            rendezvous.inspect(|rendezvous| drop(rendezvous.publish("")));
            return Ok(Self::of(Arc::new(Member::new(options, None)), None));
        }
        let outer = job::active().and_then(|job| {
            let state = job.lock();
            // A failure that has left no guard yet is news to the trainer, and this is no retry.
            (!state.machine.is_failing() || state.members.iter().all(|member| !member.has_left()))
                .then(|| (state.limits, state.rank.clone(), state.members.clone()))
        });
        let settings = Settings::new(
            &options,
            outer
                .as_ref()
                .map(|(limits, rank, _)| (*limits, rank.clone())),
        )?;
        let connects_later = options.connect_later;
        let member = Arc::new(Member::new(options, Some(settings.clone())));
        match &outer {
            Some((.., members)) => members.iter().for_each(|outer| member.defer_to(outer)),
            None => current::disarm(),
        }
        let job = job::join(&member, &settings)?;
        let directory = settings
            .directory
            .map(|path| Meeting::Directory(Arc::new(Directory::new(path))));
        match rendezvous.map(Meeting::Callbacks).or(directory) {
            Some(meeting) => job.connect(&settings.rank, meeting, &settings.network),
            None if outer.is_some() || connects_later || settings.rank.rank != 0 || settings.rank.world_size.is_none_or(|size| size == 1) => {}
            None => job.update(|state| {
                state.work_locally(Error::new(Status::Unavailable, "it was given no rendezvous; set UNHANG_RENDEZVOUS to a directory that all ranks share"));
            }),
        }
        Ok(Self::of(member, Some(job)))
    }

    /// Runs `body` in a guard. An error, or a panic, takes the failure path.
    pub fn run<T>(options: Options, body: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let guard = Self::new(options)?;
        let value = body(&guard).inspect_err(|error| drop(guard.fail(error.message())))?;
        guard.finish().map(|()| value)
    }

    fn of(member: Arc<Member>, job: Option<Arc<Job>>) -> Self {
        Self {
            inner: Some(Inner {
                member,
                job: Mutex::new(job),
            }),
            origin: Origin::current(),
        }
    }

    #[inline]
    fn inner(&self) -> Result<&Inner> {
        self.origin.check()?;
        self.inner
            .as_ref()
            .ok_or(Error::fixed(Status::Internal, "the guard was dropped"))
    }

    fn last_job(&self) -> Option<Arc<Job>> {
        lock(&self.inner().ok()?.job).clone()
    }

    /// The job, while this guard is open. One that outlives a disarmed job goes on in a new one.
    fn open_job(&self) -> Result<Option<Arc<Job>>> {
        let Inner { member, job } = self.inner()?;
        if member.has_left() {
            return Err(self.already_left());
        }
        let (Some(last), Some(settings)) = (self.last_job(), &member.settings) else {
            return Ok(None);
        };
        if !last.lock().machine.is_over() {
            return Ok(Some(last));
        }
        let next = job::join(member, settings)?;
        *lock(job) = Some(Arc::clone(&next));
        Ok(Some(next))
    }

    #[cold]
    fn already_left(&self) -> Error {
        let failure = self.last_job().and_then(|job| job.lock().error());
        failure.unwrap_or(Error::fixed(
            Status::Invalid,
            "this guard has been left; enter a new one",
        ))
    }

    /// Sets the lifeline up after entering, unless one with this rank and world size is up.
    pub fn connect(&self, rank: &Rank, rendezvous: Arc<dyn Rendezvous>) -> Result<()> {
        match self.open_job()?.zip(self.inner()?.member.settings.as_ref()) {
            Some((job, settings)) => {
                job.connect(rank, Meeting::Callbacks(rendezvous), &settings.network)
            }
            None => drop(rendezvous.publish("")),
        }
        Ok(())
    }

    /// Waits until every rank has joined the lifeline, or says why they cannot.
    pub fn wait_for_lifeline(&self, deadline: Deadline) -> Result<()> {
        let job = self
            .open_job()?
            .ok_or(Error::fixed(Status::Unavailable, "UNHANG_DISABLE is set"))?;
        let state = job.wait(deadline, |state| {
            state.lifeline_outcome().is_some() || state.cause.is_some()
        });
        let timeout = Error::fixed(
            Status::Timeout,
            "not every rank has joined the lifeline yet",
        );
        state
            .lifeline_outcome()
            .unwrap_or_else(|| Err(state.error().unwrap_or(timeout)))
    }

    /// Counts a step. It fails, with the cause, once any rank has.
    #[inline]
    pub fn step(&self) -> Result<Step> {
        if self.inner()?.member.has_left() {
            return Err(self.already_left());
        }
        current::step()
    }

    /// Says where this rank is, for the stall report.
    pub fn set_label(&self, label: &str) -> Result<()> {
        self.inner().map(|_| current::set_label(label))
    }

    /// Opens a protected section. After a failure that works until the deadline.
    pub fn protect(&self, protection: &Protection) -> Result<Option<Section>> {
        let job = if self.inner()?.member.has_left() {
            self.last_job()
        } else {
            self.open_job()?
        };
        Ok(job.map(|job| Section::open(&job, protection)))
    }

    /// Has this child process killed when this process ends, however it ends.
    pub fn adopt(&self, pid: i64) -> Result<()> {
        if self.inner()?.member.settings.is_some() {
            adoption::adopt(pid)
        } else {
            Ok(())
        }
    }

    /// The success path. If `clean` or any rank has failed, it takes the failure path and says so.
    pub fn finish(&self) -> Result<()> {
        let (job, member) = (self.open_job()?, &self.inner()?.member);
        match job {
            _ if !member.leave() => Err(self.already_left()),
            Some(job) => job.finish(member),
            None => member.clean.run(),
        }
    }

    /// The start of the failure path, for use before the stack unwinds: arm, tell and print.
    pub fn raise(&self, failure: impl Into<Failure>) -> Result<()> {
        if !self.inner()?.member.has_left() && self.open_job()?.is_some() {
            current::raise(failure)
        } else {
            Ok(())
        }
    }

    /// The failure path. It returns with the deadline armed. After the first call it does nothing.
    pub fn fail(&self, failure: impl Into<Failure>) -> Result<()> {
        let member = &self.inner()?.member;
        let job = if member.has_left() {
            None
        } else {
            self.open_job()?
        };
        match job {
            _ if !member.leave() => {}
            Some(job) => {
                job.probe_now();
                job.raise(failure.into());
                job.unwind(member);
            }
            None => drop(member.clean.run()),
        }
        Ok(())
    }

    /// The job's failure, if there is one.
    pub fn outcome(&self) -> Result<Option<Outcome>> {
        self.inner().map(|_| self.last_job()?.outcome())
    }

    /// Ends the deadline that a failure armed.
    pub fn disarm(&self) -> Result<()> {
        self.inner()
            .map(|_| self.last_job().iter().for_each(Job::disarm))
    }

    /// Whether this rank is known to have finished.
    pub fn has_finished(&self, rank: u32) -> bool {
        self.last_job()
            .is_some_and(|job| job.lock().board.own().finished().contains(rank))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.inner.take());
        } else if std::thread::panicking() {
            let _ = self.fail("the thread panicked");
        } else if let Some(job) = self.last_job()
            && let Some(Inner { member, .. }) =
                self.inner.as_ref().filter(|inner| inner.member.leave())
        {
            member.on_failure.take();
            job.part_with(member);
        }
    }
}
