//! One submitted job. It runs at most once, and a failure that nobody looks at is printed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::workers::{Task, Workers};
use crate::os::fork::Origin;
use crate::registry::Uncollected;
use crate::registry::current::{self, PoolId, Work, WorkScope};
use crate::sync::hooks::Blocking;
use crate::sync::{AtomicBool, Event, Mutex, clean_up, contain, lock};
use crate::{Deadline, Error, Result, Status, memory};

const CANCELLED: Error = Error::fixed(Status::Cancelled, "the job was cancelled before it ran");
const NOT_DONE: Error = Error::fixed(Status::Timeout, "the job was not done before the timeout");

type Body<T> = Box<dyn FnOnce() -> Result<T> + Send>;

struct Slot<T> {
    /// Until somebody takes it, to run it or to drop it.
    body: Option<Body<T>>,
    outcome: Option<Result<T>>,
    has_run: bool,
    has_handle: bool,
}

struct Shared<T> {
    pool: Arc<Workers>,
    slot: Mutex<Slot<T>>,
    is_cancelled: AtomicBool,
    has_outcome: AtomicBool,
    settled: Event,
    uncollected: Uncollected,
}

impl<T> Shared<T> {
    /// Takes the body, and says whether it is still to run.
    fn take(&self) -> Option<(Body<T>, bool)> {
        let mut slot = lock(&self.slot);
        let body = slot.body.take()?;
        self.pool.note_job_taken();
        slot.has_run = !self.is_cancelled.load(SeqCst) && self.pool.stopped().is_none();
        Some((body, slot.has_run))
    }

    fn discard(&self, body: Body<T>) {
        clean_up(|| drop(body));
        let reason = self.pool.stopped().map(|(reason, _)| reason.clone());
        self.finish(Err(reason.unwrap_or(CANCELLED)));
    }

    fn finish(&self, outcome: Result<T>) {
        let mut slot = lock(&self.slot);
        let earlier = slot.outcome.replace(outcome);
        self.has_outcome.store(true, SeqCst);
        let has_handle = slot.has_handle;
        drop((slot, earlier));
        self.settled.notify_all();
        if !has_handle {
            self.dispose();
        }
        self.pool.note_job_finished();
    }

    /// Drops the outcome, if there is one, once the handle is gone.
    fn dispose(&self) {
        let outcome = lock(&self.slot).outcome.take();
        self.uncollected.print();
        clean_up(|| drop(outcome));
    }

    fn note_failure(&self, failure: &Error) {
        let pool = &self.pool.name;
        (self.uncollected).note(format!("a job of pool {pool:?} failed: {failure}"));
    }
}

impl<T: Send> Work for Shared<T> {
    fn is_cancelled(&self) -> bool {
        let pool = self.pool.stopped();
        self.is_cancelled.load(SeqCst)
            || pool.is_some_and(|(reason, _)| reason.status() == Status::Cancelled)
    }

    fn abandon(&self) {
        self.finish(Err(current::ABANDONED));
    }

    fn is_job_of(&self, pool: PoolId) -> bool {
        self.pool.id() == pool
    }
}

impl<T: Send + 'static> Task for Shared<T> {
    fn run(self: Arc<Self>, blocking: &mut Option<Blocking>) {
        let Some((body, is_wanted)) = self.take() else {
            return;
        };
        *blocking = None;
        let _scope = WorkScope::begin(self.clone());
        match is_wanted {
            true => self.finish(contain(body).inspect_err(|failure| self.note_failure(failure))),
            false => self.discard(body),
        }
    }

    /// Its waiters need no free worker to learn this. A worker drops the body later.
    fn stop(&self, reason: &Error) {
        let mut slot = lock(&self.slot);
        if slot.body.is_some() && slot.has_handle {
            slot.outcome.get_or_insert_with(|| Err(reason.clone()));
            self.has_outcome.store(true, SeqCst);
            drop(slot);
            self.settled.notify_all();
        }
    }
}

/// A handle to a submitted job. Dropping it lets the job go on.
pub struct Job<T> {
    shared: Arc<Shared<T>>,
    origin: Origin,
}

impl<T: Send + 'static> Job<T> {
    pub(super) fn submit<F>(pool: &Arc<Workers>, make: impl FnOnce() -> F) -> Result<Self>
    where
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        if pool.queued() >= memory::LONG && pool.stopped().is_none() {
            memory::check_headroom()?;
        }
        let shared = Arc::new(Shared {
            pool: pool.clone(),
            slot: Mutex::new(Slot {
                body: None,
                outcome: None,
                has_run: false,
                has_handle: true,
            }),
            is_cancelled: AtomicBool::new(false),
            has_outcome: AtomicBool::new(false),
            settled: Event::on_behalf_of(pool.id()),
            uncollected: Uncollected::default(),
        });
        // By reference: a job that is refused must not be dropped under the pool's lock.
        let mut make = Some(make);
        pool.add_job(|| {
            lock(&shared.slot).body = make.take().map(|make| Box::new(make()) as Body<T>);
            shared.clone()
        })?;
        let origin = Origin::current();
        Ok(Self { shared, origin })
    }

    /// Waits for the job, and gives what it returned.
    pub fn join(self) -> Result<T> {
        self.wait(Duration::MAX)?;
        let outcome = lock(&self.shared.slot).outcome.take();
        outcome.unwrap_or(Err(NOT_DONE))
    }

    /// Waits for the job, and says how it went. It may be called again.
    ///
    /// A worker of the same pool runs the job itself if no other is free, so jobs may wait for jobs.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.origin.check()?;
        let (job, deadline) = (&self.shared, Deadline::after(timeout));
        let is_settled = || job.has_outcome.load(SeqCst);
        while job.pool.is_own_thread() && !is_settled() && lock(&job.slot).body.is_some() {
            match job.pool.deference(deadline) {
                None => job.clone().run(&mut None),
                Some(_) if deadline.has_passed() => break,
                Some(soon) => _ = job.settled.sleep(soon, is_settled),
            }
        }
        if !is_settled() && !job.settled.wait(deadline, is_settled, || None) {
            return Err(NOT_DONE);
        }
        let slot = lock(&job.slot);
        let error = slot
            .outcome
            .as_ref()
            .and_then(|it| it.as_ref().err().cloned());
        // A broken pool fails all its jobs for one reason.
        let source = if slot.has_run {
            &job.uncollected
        } else {
            &job.pool.uncollected
        };
        drop(slot);
        match error {
            None => Ok(()),
            Some(error) => Err(source.deliver(error)),
        }
    }

    /// Drops the job if it has not started. If it has, [`crate::registry::cancelled`] tells it.
    pub fn cancel(&self) -> Result<()> {
        self.origin.check()?;
        self.shared.is_cancelled.store(true, SeqCst);
        if let Some((body, _)) = self.shared.take() {
            self.shared.discard(body);
        }
        Ok(())
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.shared.clone());
        }
        lock(&self.shared.slot).has_handle = false;
        self.shared.dispose();
    }
}
