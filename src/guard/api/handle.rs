//! The guard that a trainer holds.

use std::sync::Arc;

use super::current::{self, Step};
use super::section::{self, Protection, Section};
use super::{adoption, exit, leaving};
use crate::guard::config::{Failure, HookKind, Options, Rendezvous, Settings, is_disabled};
use crate::guard::policy::Outcome;
use crate::guard::runtime::{Meeting, Member, Runtime, active};
use crate::lifeline::Directory;
use crate::os::fork::Origin;
use crate::os::monitor::Monitor;
use crate::rank::Rank;
use crate::{Deadline, Error, Result, Status, calls};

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
    runtime: Monitor<Option<Arc<Runtime>>>,
}

fn join(member: &Arc<Member>, settings: &Settings) -> Result<Arc<Runtime>> {
    active::join(member, settings).inspect(|_| exit::watch())
}

impl Guard {
    /// Enters a guard. It joins one that is open, and disarms one that has failed.
    pub fn new(mut options: Options) -> Result<Self> {
        let rendezvous = options.rendezvous.take();
        if is_disabled()? {
            rendezvous.inspect(|rendezvous| drop(rendezvous.publish("")));
            return Ok(Self::of(Member::new(options, None, 0), None));
        }
        calls::note_thread();
        let outer = active::get().and_then(|runtime| {
            let state = runtime.read();
            // A failure that has left no guard yet is news to the trainer, and this is no retry.
            let is_retry = state.policy().is_failing()
                && state.members().iter().any(|member| member.has_left());
            (!is_retry && state.takes_new_guards())
                .then(|| (*state.policy().limits(), state.policy().rank().clone()))
        });
        let may_lack_rendezvous = outer.is_some() || options.connect_later;
        let is_outermost = outer.is_none();
        let settings = Settings::new(&options, outer)?;
        let member = Member::new(options, Some(settings.clone()), section::next_id());
        if is_outermost {
            current::disarm();
        }
        let runtime = join(&member, &settings)?;
        let Settings {
            rank,
            network,
            directory,
            ..
        } = settings;
        let directory = directory.map(|path| Meeting::Directory(Arc::new(Directory::new(path))));
        match rendezvous.map(Meeting::Callbacks).or(directory) {
            Some(meeting) => active::connect(&runtime, &rank, meeting, &network),
            None if may_lack_rendezvous || rank.rank != 0 || rank.world_size <= Some(1) => {}
            None => {
                let why = "it was given no rendezvous; set UNHANG_RENDEZVOUS to a directory that all ranks share";
                runtime.update(|state| state.work_locally(Error::fixed(Status::Unavailable, why)));
            }
        }
        Ok(Self::of(member, Some(runtime)))
    }

    /// Runs `body` in a guard. An error, or a panic, takes the failure path.
    pub fn run<T>(options: Options, body: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let guard = Self::new(options)?;
        let value = body(&guard).inspect_err(|error| drop(guard.fail(error.message())))?;
        guard.finish().map(|()| value)
    }

    fn of(member: Arc<Member>, runtime: Option<Arc<Runtime>>) -> Self {
        Self {
            inner: Some(Inner {
                member,
                runtime: Monitor::new(runtime),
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

    fn last_runtime(&self) -> Option<Arc<Runtime>> {
        self.inner().ok()?.runtime.lock().clone()
    }

    /// The runtime, while this guard is open. One that outlives a disarmed failure goes on in a new one.
    fn open_runtime(&self) -> Result<Option<Arc<Runtime>>> {
        let Inner { member, runtime } = self.inner()?;
        if member.has_left() {
            return Err(self.already_left());
        }
        let (Some(last), Some(settings)) = (self.last_runtime(), member.settings()) else {
            return Ok(None);
        };
        if !last.read().policy().is_over() {
            return Ok(Some(last));
        }
        let next = join(member, settings)?;
        *runtime.lock() = Some(Arc::clone(&next));
        Ok(Some(next))
    }

    #[cold]
    fn already_left(&self) -> Error {
        let failure = self
            .last_runtime()
            .and_then(|runtime| runtime.read().policy().outcome())
            .map(leaving::error_of);
        failure.unwrap_or(Error::fixed(
            Status::Invalid,
            "this guard has been left; enter a new one",
        ))
    }

    /// Sets the lifeline up after entering, unless one with this rank and world size is up.
    pub fn connect(&self, rank: &Rank, rendezvous: Arc<dyn Rendezvous>) -> Result<()> {
        match self.open_runtime()?.zip(self.inner()?.member.settings()) {
            Some((runtime, settings)) => active::connect(
                &runtime,
                rank,
                Meeting::Callbacks(rendezvous),
                &settings.network,
            ),
            None => drop(rendezvous.publish("")),
        }
        Ok(())
    }

    /// Waits until every rank has joined the lifeline, or says why they cannot.
    pub fn wait_for_lifeline(&self, deadline: Deadline) -> Result<()> {
        let runtime = self.open_runtime()?;
        let runtime = runtime.ok_or(Error::fixed(Status::Unavailable, "UNHANG_DISABLE is set"))?;
        let state = runtime.wait(deadline, |state| {
            state.lifeline_outcome().is_some() || state.policy().outcome().is_some()
        });
        let timeout = || {
            Error::new(
                Status::Timeout,
                format!(
                    "not every rank has joined the lifeline yet: it lacks {}",
                    state.absentees()
                ),
            )
        };
        state.lifeline_outcome().unwrap_or_else(|| {
            Err(state
                .policy()
                .outcome()
                .map_or_else(timeout, leaving::error_of))
        })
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
        let runtime = if self.inner()?.member.has_left() {
            self.last_runtime()
        } else {
            self.open_runtime()?
        };
        Ok(runtime.map(|runtime| Section::open(&runtime, protection)))
    }

    /// Has this child process killed when this process ends, however it ends.
    pub fn adopt(&self, pid: i64) -> Result<()> {
        if self.inner()?.member.settings().is_some() {
            adoption::adopt(pid)
        } else {
            Ok(())
        }
    }

    /// The success path. If `clean` or any rank has failed, it takes the failure path and says so.
    pub fn finish(&self) -> Result<()> {
        let (runtime, member) = (self.open_runtime()?, &self.inner()?.member);
        match runtime {
            _ if !member.leave() => Err(self.already_left()),
            Some(runtime) => leaving::finish(&runtime, member),
            None => member.run(HookKind::Clean, |_, _| {}),
        }
    }

    /// The start of the failure path, for use before the stack unwinds: arm, tell and print.
    pub fn raise(&self, failure: impl Into<Failure>) -> Result<()> {
        if !self.inner()?.member.has_left() && self.open_runtime()?.is_some() {
            current::raise(failure)
        } else {
            Ok(())
        }
    }

    /// The failure path. It returns with the deadline armed. After the first call it does nothing.
    pub fn fail(&self, failure: impl Into<Failure>) -> Result<()> {
        let member = &self.inner()?.member;
        let runtime = if member.has_left() {
            None
        } else {
            self.open_runtime()?
        };
        match runtime {
            _ if !member.leave() => {}
            Some(runtime) => {
                leaving::raise(&runtime, failure.into());
                leaving::unwind(&runtime, member);
            }
            None => member.clean_after_failure(),
        }
        Ok(())
    }

    /// The job's failure, if there is one.
    pub fn outcome(&self) -> Result<Option<Outcome>> {
        self.inner().map(|_| self.last_runtime()?.outcome())
    }

    /// Ends the deadline that a failure armed.
    pub fn disarm(&self) -> Result<()> {
        self.inner()
            .map(|_| self.last_runtime().iter().for_each(current::disarm_runtime))
    }

    /// Whether this rank is known to have finished.
    pub fn has_finished(&self, rank: u32) -> bool {
        self.last_runtime()
            .is_some_and(|runtime| runtime.read().policy().replica().finished().contains(rank))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.inner.take());
        } else if std::thread::panicking() {
            let _ = self.fail("the thread panicked");
        } else if let Some(runtime) = self.last_runtime()
            && let Some(Inner { member, .. }) =
                self.inner.as_ref().filter(|inner| inner.member.leave())
        {
            member.take(HookKind::OnFailure);
            leaving::part_with(&runtime, member);
        }
    }
}
