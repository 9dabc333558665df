//! The process's one guarded job: its lock, its thread, and how it starts and ends.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use super::connection::Meeting;
use super::machine::Event;
use super::member::Member;
use super::settings::Settings;
use super::state::State;
use super::{STEPS, leaving};
use crate::lifeline::{Lifeline, NetworkOptions, Replicas};
use crate::os::fork::PerProcess;
use crate::os::poll::{Poll, Waker};
use crate::os::thread::{self, BlockedSignals};
use crate::os::{process, signals};
use crate::rank::Rank;
use crate::sync::plain::{lock, wait_until};
use crate::{Deadline, Error, Result, Status};

const STACK: usize = 512 << 10;
/// How long the end of a job waits for errands, which may be stuck in the user's code.
pub const ERRAND_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Process {
    active: Mutex<Option<Arc<Job>>>,
    /// Held while a job starts or ends, as jobs share the signals and the step count.
    changeover: Mutex<()>,
    lifelines_opened: AtomicU32,
}

static PROCESS: PerProcess<Process> = PerProcess::new();
static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);

pub struct Job {
    state: Mutex<State>,
    changed: Condvar,
    /// The thread and its waker, until the job ends.
    driver: Mutex<Option<(JoinHandle<()>, Arc<Waker>)>>,
}

/// A lock, held with signals blocked: a handler that calls `exit` would come back for it.
pub struct Locked<'a, T> {
    guard: MutexGuard<'a, T>,
    _blocked: BlockedSignals,
}

impl<'a, T> Locked<'a, T> {
    fn new(mutex: &'a Mutex<T>) -> Self {
        let _blocked = BlockedSignals::asynchronous();
        Self {
            guard: lock(mutex),
            _blocked,
        }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

pub fn active() -> Option<Arc<Job>> {
    Locked::new(&PROCESS.get().active).clone()
}

/// Adds `member` to the active job, or to a new one.
pub fn join(member: &Arc<Member>, settings: &Settings) -> Result<Arc<Job>> {
    let _changeover = Locked::new(&PROCESS.get().changeover);
    let job = active().map_or_else(|| Job::start(settings), Ok)?;
    process::on_exit_first(leaving::at_start_of_exit);
    job.update(|state| {
        state.members.push(Arc::clone(member));
        state.limits = settings.limits;
        state.reporter.report_path = settings
            .report_path
            .clone()
            .or(state.reporter.report_path.take());
        settings
            .stop_signals
            .iter()
            .for_each(|&signal| signals::set_stops(signal, true));
    });
    Ok(job)
}

impl Job {
    fn start(settings: &Settings) -> Result<Arc<Self>> {
        let waker = Arc::new(Waker::new().map_err(|why| {
            Error::new(
                Status::Exhausted,
                format!("cannot start the guard: {why}; raise ulimit -n"),
            )
        })?);
        let job = Arc::new(Self {
            state: Mutex::new(State::new(settings, &waker)?),
            changed: Condvar::new(),
            driver: Mutex::new(None),
        });
        STEPS.get().reset();
        signals::begin(waker.sender(), &(divert_steps as fn()));
        let (served, woken) = (Arc::clone(&job), Arc::clone(&waker));
        let thread = thread::spawn("unhang-guard", STACK, move || served.serve(&woken))
            .inspect_err(|_| signals::end())?;
        *lock(&job.driver) = Some((thread, waker));
        *lock(&PROCESS.get().active) = Some(Arc::clone(&job));
        if !HAS_EXIT_HANDLER.swap(true, SeqCst) {
            process::on_exit(leaving::at_exit);
        }
        Ok(job)
    }

    fn serve(&self, waker: &Waker) {
        let mut poll = Poll::default();
        loop {
            waker.reset();
            let mut state = lock(&self.state);
            // After a bug of ours the lifeline must stay open, or the others would take us for lost.
            let turn = catch_unwind(AssertUnwindSafe(|| state.turn(&mut poll)));
            let until = turn.unwrap_or_else(|_| {
                poll.clear();
                Deadline::after(Duration::from_millis(100))
            });
            let is_done = state.machine.is_over() && state.connection.lifeline.is_none();
            drop(state);
            self.changed.notify_all();
            if is_done {
                return;
            }
            poll.watch(waker.fd(), false);
            poll.wait(until);
        }
    }

    pub fn lock(&self) -> Locked<'_, State> {
        Locked::new(&self.state)
    }

    /// Changes the state, and lets everything follow from the change before it returns.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.drive(Event::Tick);
        lock(&self.driver)
            .iter()
            .for_each(|(_, waker)| waker.wake());
        self.changed.notify_all();
        result
    }

    /// Waits until `is_done`, the deadline, or the end of the job.
    pub fn wait(
        &self,
        deadline: Deadline,
        is_done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        wait_until(&self.changed, lock(&self.state), deadline, |state| {
            state.machine.is_over() || is_done(state)
        })
    }

    /// Ends the job: no deadline, no thread, no socket and no signal handler is left.
    pub fn end(self: &Arc<Self>) {
        let changeover = lock(&PROCESS.get().changeover);
        if lock(&PROCESS.get().active)
            .take_if(|active| Arc::ptr_eq(active, self))
            .is_none()
        {
            return;
        }
        self.update(|state| {
            state.leave_lifeline();
            state.drive(Event::End);
            STEPS.get().let_through();
        });
        let driver = lock(&self.driver).take();
        let waker = driver.map(|(thread, waker)| (thread.join(), waker));
        let mut state = self.lock();
        state.watchdog.dismiss();
        let users = (
            std::mem::take(&mut state.members),
            state.connection.take_meeting(),
        );
        let State {
            reporter,
            connection,
            watch,
            canceller,
            stack_printer,
            ..
        } = &*state;
        let lanes = [
            &reporter.printer,
            &reporter.filer,
            &connection.scout,
            &watch.prober,
            canceller,
            stack_printer,
        ]
        .map(Clone::clone);
        drop(state);
        signals::end();
        drop((waker, changeover));
        let patience = Deadline::after(ERRAND_PATIENCE);
        lanes.iter().for_each(|lane| lane.drain(patience));
        drop(users);
    }

    /// Sets the lifeline up. A job works without one, so trouble is printed and is no error.
    pub fn connect(&self, rank: &Rank, meeting: Meeting, network: &NetworkOptions) {
        let card = self.open_lifeline(rank, &meeting, network);
        // A collective rendezvous needs every rank to take part, even with nothing to say.
        if let Meeting::Callbacks(rendezvous) = &meeting
            && let Err(why) = rendezvous.publish(card.as_deref().unwrap_or(""))
            && card.is_some()
        {
            return self.update(|state| {
                state.work_locally(Error::new(
                    Status::Unavailable,
                    format!("publishing its card failed: {why}"),
                ))
            });
        }
        if card.is_some() {
            let patience = Deadline::after(self.lock().limits.join);
            drop(self.wait(patience, |state| {
                state.lifeline_outcome().is_some() || state.machine.is_failing()
            }));
        }
    }

    /// Gives the new lifeline's card, if there is a new one.
    fn open_lifeline(
        &self,
        rank: &Rank,
        meeting: &Meeting,
        network: &NetworkOptions,
    ) -> Option<String> {
        let is_unchanged = |state: &State| {
            (state.rank.rank, state.rank.world_size) == (rank.rank, rank.world_size)
        };
        if self.update(|state| {
            let keeps = !state.machine.is_running()
                || (is_unchanged(state)
                    && (state.connection.lifeline.is_some() || rank.world_size == Some(1)));
            if !keeps {
                state.leave_lifeline();
            }
            keeps
        }) {
            return None;
        }
        drop(self.wait(Deadline::Never, |state| state.connection.lifeline.is_none()));
        let (card, _replaced) = self.update(|state| {
            if !state.machine.is_running() {
                return None;
            }
            (state.rank, state.board, state.preemption) =
                (rank.clone(), Replicas::default(), Default::default());
            let opened = match rank.world_size {
                Some(1) => return None,
                Some(size) => {
                    state.board =
                        Replicas::new(PROCESS.get().lifelines_opened.fetch_add(1, SeqCst));
                    Lifeline::open(rank.rank, size, network, &mut state.board)
                }
                None => Err(Error::new(
                    Status::Unavailable,
                    "the world size is unknown; set WORLD_SIZE, or pass the rank",
                )),
            };
            let lifeline = opened.map_err(|why| state.work_locally(why)).ok()?;
            state.watch.expect_ranks();
            Some((
                lifeline.card().to_text(),
                state.connection.open(lifeline, meeting.clone()),
            ))
        })?;
        Some(card)
    }
}

impl State {
    /// Whether all ranks have joined, or `None` while they still may.
    pub fn lifeline_outcome(&self) -> Option<Result<()>> {
        match (self.rank.world_size, &self.connection.lifeline) {
            (Some(1), _) => Some(Ok(())),
            (Some(size), Some(_)) => (self.board.own().joined().covers(size)
                && self.board.own().conflict().is_none())
            .then_some(Ok(())),
            _ => Some(Err(self.connection.trouble.clone().unwrap_or(
                Error::fixed(Status::Unavailable, "the guard has no lifeline"),
            ))),
        }
    }
}

fn divert_steps() {
    STEPS.get().divert();
}
