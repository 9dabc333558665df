//! What lies under the runtime's lock: the policy, and the means to do what it says.
//!
//! Nothing here blocks, or runs or drops the user's code.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::connection::{Connection, Meeting};
use super::executor::Executor;
use super::inquiry;
use super::last_words::{self, Will};
use super::member::{Member, Sampler};
use super::output::Output;
use super::steps::STEPS;
use super::watchdog::Watchdog;
use crate::diagnose::Life;
use crate::guard::config::{self, HookKind, Settings};
use crate::guard::policy::{Action, Event, History, Policy, Readings};
use crate::guard::report::cause::EXIT_FAILED;
use crate::guard::report::documents;
use crate::lifeline::{Lifeline, NetworkOptions, Position, RankSet};
use crate::os::fork::PerProcess;
use crate::os::poll::Poll;
use crate::os::signals::{self, SIGINT, SIGTERM, fatal};
use crate::os::{process, wakeup};
use crate::rank::Rank;
use crate::status::workers::Ended;
use crate::status::{Identity, Responder, deaths};
use crate::sync::plain::lock;
use crate::{Deadline, Error, Result, Status, calls, launcher, registry, text};

/// A dying rank that is held ends anyway if the guard's thread takes no turn for this long.
const HOLD_LEASE: Duration = Duration::from_secs(5);

pub struct State {
    policy: Policy,
    members: Vec<Arc<Member>>,
    connection: Connection,
    responder: Responder,
    launch: u32,
    born: Instant,
    /// Where this rank stands at start-up, for `unhang status`.
    pub startup: Option<Life>,
    watchdog: Watchdog,
    will: Will,
    output: Output,
    canceller: Executor,
    dumper: Executor,
    saver: Executor,
    prober: Executor,
    examiner: Executor,
    /// What those two have found.
    results: (Sender<Event>, Receiver<Event>),
    report_path: Option<PathBuf>,
    scope: Option<String>,
    /// Whether SIGTERM and SIGINT are held.
    held: [bool; 2],
    is_exiting: bool,
    launcher_drops_output: bool,
}

/// It outlasts a guard, so its end is told once. Only the first guard can be sure to find it.
static LAUNCHER: PerProcess<OnceLock<Mutex<Option<launcher::Watch>>>> = PerProcess::new();

pub fn now_us() -> u64 {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH);
    since_1970.map_or(0, |since| since.as_micros() as u64)
}

impl State {
    pub(super) fn new(settings: &Settings, history: History, output: Output) -> Result<Self> {
        let (host, main_thread) = (process::host_name(), std::process::id().into());
        let (rank, now) = (settings.rank.clone(), Instant::now());
        let policy = Policy::new(settings.limits, rank, host, main_thread, history, now);
        let launch = Identity::launch();
        LAUNCHER.get().get_or_init(|| launcher::Watch::new().into());
        Ok(Self {
            responder: Responder::new(inquiry::identity(&policy, launch, None), wakeup::wake),
            launch,
            born: now,
            startup: None,
            policy,
            members: Vec::new(),
            connection: Connection::new(),
            watchdog: Watchdog::start()?,
            will: Will::new(),
            output,
            canceller: Executor::new("unhang-cancel"),
            dumper: Executor::new("unhang-dump"),
            saver: Executor::new("unhang-save"),
            prober: Executor::new("unhang-probe"),
            examiner: Executor::new("unhang-examine"),
            results: channel(),
            report_path: None,
            scope: None,
            held: [false; 2],
            is_exiting: false,
            launcher_drops_output: launcher::drops_unread_output(),
        })
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The outermost first.
    pub fn members(&self) -> &[Arc<Member>] {
        &self.members
    }

    pub fn launch(&self) -> u32 {
        self.launch
    }

    /// When the outermost guard was entered, in microseconds since 1970.
    pub fn started_us(&self) -> u64 {
        now_us().saturating_sub(self.born.elapsed().as_micros() as u64)
    }

    pub fn position(&self) -> Position {
        self.policy.position(&self.readings())
    }

    /// Whether `on_failure` runs on a thread of the library's.
    pub fn saves_for_trainer(&self) -> bool {
        !self.saver.is_idle()
    }

    pub fn has_lifeline(&self) -> bool {
        self.connection.is_open()
    }

    /// Tells the policy, and does all that follows.
    pub fn send(&mut self, event: Event) {
        let (policy, limits) = (&self.policy, self.policy.limits());
        if matches!(event, Event::Raise(_))
            && policy.is_running()
            && limits.may_exit
            && policy.section_count() == 0
        {
            // Before anything that allocates, as the failure may be a lack of memory.
            self.watchdog.set(
                Deadline::after(limits.last_output()).plus(limits.deadline),
                EXIT_FAILED,
            );
        }
        if !self.policy.is_over() {
            let handled = signals::take_handled().map(|it| match signals::is_for_engine(it) {
                true => Event::EngineSignalled(signals::name(it)),
                false => Event::Signalled(signals::name(it)),
            });
            let stop = signals::take_stop_request()
                .map(signals::name)
                .map(Event::StopRequested);
            [handled, stop]
                .into_iter()
                .flatten()
                .chain([event])
                .for_each(|event| self.settle(event));
        }
        // The process may end as soon as the lock is let go.
        let is_free = self.policy.is_failing() && !self.policy.must_stay();
        self.connection.with_lifeline(|lifeline| {
            if is_free {
                lifeline.hurry();
            }
            lifeline.send(self.policy.replicas());
        });
        self.enforce_exit();
        match self.policy.controls().may_die {
            Some(true) => fatal::release(),
            Some(false) if self.policy.is_held_by_another_rank() => fatal::hold(HOLD_LEASE),
            _ => {}
        }
    }

    /// Tells the policy of a worker's death, before the error that it has led to.
    pub fn explain_workers(&mut self, ended: Vec<Ended>) {
        if let Some((name, death)) = self.will.explain_workers(ended) {
            self.send(Event::WorkerDied(name, death));
        }
    }

    /// The deadline comes first, then the notice, and only then what may take time.
    fn settle(&mut self, event: Event) {
        let mut next = Some(event);
        while let Some(event) = next {
            let actions = self.policy.on(event, &self.readings());
            self.apply_controls();
            self.connection
                .with_lifeline(|lifeline| lifeline.send(self.policy.replicas()));
            next = (!actions.is_empty()).then_some(Event::Tick);
            for action in actions {
                next = self.perform(action).or(next);
            }
        }
    }

    fn readings(&self) -> Readings {
        Readings {
            now: Instant::now(),
            time_us: now_us(),
            steps: STEPS.get().count(),
            recorded_calls: calls::total(),
            has_lifeline: self.has_lifeline(),
            is_written: self.policy.is_failing()
                && self.output.is_written()
                && (!self.is_exiting || self.connection.executor().is_idle()),
            has_save_to_make: self
                .members
                .iter()
                .any(|member| member.has(HookKind::OnFailure)),
            has_stuck_save: self.members.iter().any(|member| member.has_stuck_save())
                || self.saves_for_trainer(),
            exit_waits_for_jobs: registry::exit::is_waiting_for_jobs(),
            has_dump_to_write: self.members.iter().any(|member| member.has(HookKind::Dump))
                || !self.dumper.is_idle(),
            term_is_waiting: signals::is_waiting(SIGTERM),
            interrupt_is_waiting: signals::is_waiting(SIGINT),
        }
    }

    fn apply_controls(&mut self) {
        let controls = self.policy.controls();
        // An exit that is due at once waits for `enforce_exit`, which comes after the last send.
        if controls.exit_at != Deadline::Now {
            self.enforce_exit();
        }
        match controls.diverts_steps {
            true => _ = STEPS.get().divert(),
            false => STEPS.get().let_through(),
        }
        // A handler may have diverted them since the policy last looked.
        if signals::has_stop_request() && !self.policy.is_over() {
            STEPS.get().divert();
        }
        let wanted = [
            (SIGTERM, controls.holds_term),
            (SIGINT, controls.holds_interrupt),
        ];
        for ((signal, holds), held) in wanted.into_iter().zip(&mut self.held) {
            if std::mem::replace(held, holds) != holds {
                signals::set_held(signal, holds);
            }
        }
    }

    fn enforce_exit(&self) {
        let controls = self.policy.controls();
        // A signal that is about to end the process has the last word on its status.
        let exit_at = if fatal::is_dying() {
            Deadline::Never
        } else {
            controls.exit_at
        };
        self.watchdog.set(exit_at, controls.exit_status);
    }

    /// Gives the answer, if the action has one.
    fn perform(&mut self, action: Action) -> Option<Event> {
        let Rank {
            rank, world_size, ..
        } = *self.policy.rank();
        let patience = self.policy.limits().last_output();
        match action {
            Action::DivertSteps => return Some(Event::StepsDiverted(STEPS.get().divert())),
            Action::CountKills(counts) => {
                return Some(Event::KillsCounted(deaths::explain(&counts)));
            }
            Action::Say(message) => self.say(&message),
            Action::SayWhyAbsent(message) => {
                self.say(&format!("{message}; {}", self.connection.advice()))
            }
            Action::WriteErrorFile(cause) => {
                let path = config::path(&None, "TORCHELASTIC_ERROR_FILE")?;
                self.output
                    .write(path, documents::error_file(&cause, rank, now_us()));
            }
            Action::WriteReport(cause) => {
                let report = documents::report(
                    &cause,
                    self.policy.replica(),
                    world_size,
                    self.scope.as_deref(),
                );
                self.output.write(self.report_path.clone()?, report);
            }
            Action::PrintStacks => self
                .output
                .print_stacks(self.hook(|member| &member.print_stacks)?, patience),
            Action::Examine { with_stacks } => {
                let results = self.results.0.clone();
                self.examiner
                    .push(move || _ = results.send(Event::Examined(inquiry::examine(with_stacks))));
            }
            Action::AskForStacks(ranks) => {
                let others = ranks.without(&RankSet::of(rank));
                if !others.is_empty() {
                    self.connection
                        .with_lifeline(|lifeline| lifeline.ask_for_stacks(others));
                }
                let print_stacks = self
                    .hook(|member| &member.print_stacks_in_stalls)
                    .filter(|_| ranks.contains(rank))?;
                self.say(&format!("the stacks of rank {rank}:"));
                self.output.print_stacks(print_stacks, patience);
            }
            Action::CancelReadAhead(reason) => {
                let reason = Error::new(Status::Cancelled, reason);
                self.canceller
                    .push(move || registry::cancel_read_ahead(&reason));
            }
            Action::Probe { wants_groups } => {
                let (sampler, results) = (
                    self.sampler().filter(|_| self.prober.is_idle())?,
                    self.results.0.clone(),
                );
                self.prober.push(move || {
                    _ = results.send(Event::Sampled(sampler(wants_groups), Instant::now()))
                });
            }
            Action::Dump => {
                let (members, output) = (self.members.clone(), self.output.clone());
                self.dumper.push(move || {
                    for member in members {
                        let _ = member.run(HookKind::Dump, |why, _| {
                            output.say(None, &format!("dump failed: {why}"))
                        });
                    }
                });
            }
            Action::SaveForTrainer => {
                let (members, output) = (self.members.clone(), self.output.clone());
                self.saver.push(move || {
                    for member in members.iter().rev().filter(|it| it.has_stuck_save()) {
                        let _ = member.run(HookKind::OnFailure, |why, _| {
                            output.say(None, &format!("on_failure failed: {why}"))
                        });
                    }
                });
            }
            Action::ReportExiting(after) => {
                let report = inquiry::exit_report(&self.policy, &self.readings(), after);
                let output = self.output.clone();
                self.examiner.push(move || output.say(None, &report()));
            }
            Action::LookUp(ranks) => self.connection.look_up(ranks),
            Action::StartSurvey(number) => self
                .connection
                .with_lifeline(|lifeline| lifeline.start_survey(number)),
            Action::AnswerSurvey {
                origin,
                number,
                here,
            } => {
                self.connection
                    .with_lifeline(|lifeline| lifeline.answer_survey(origin, number, vec![here]));
            }
            Action::PrepareExit { is_stuck } => {
                self.is_exiting = true;
                self.connection.withdraw();
                let print_stacks = self
                    .hook(|member| &member.print_stacks)
                    .filter(|_| is_stuck);
                self.output
                    .close(self.hook(|member| &member.flush), print_stacks, patience);
            }
        }
        None
    }

    /// One turn of the guard's thread. It fills `poll` for the next wait, and gives that wait's end.
    pub(super) fn turn(&mut self, poll: &mut Poll) -> Deadline {
        self.watch_signals();
        let (news, health) = self.connection.advance(poll, self.policy.replicas());
        for mut news in news {
            last_words::explain_loss(&mut news);
            let (policy, readings) = (&self.policy, self.readings());
            let standing = || inquiry::standing(policy, &readings, self.startup.as_ref());
            if let Some(news) = self.responder.take(news, standing) {
                self.send(Event::News(news));
            }
        }
        if let Err(why) = health {
            self.work_locally(why);
        }
        self.keep_will();
        self.connection.look_up(Vec::new());
        while let Ok(result) = self.results.1.try_recv() {
            // A late sample must not replace the one that was taken as the guard was left.
            if self.policy.is_running() || !matches!(result, Event::Sampled(..)) {
                self.send(result);
            }
        }
        let watch = LAUNCHER.get().get();
        if let Some(ended) = watch.and_then(|watch| lock(watch).take_if(|it| it.has_ended())) {
            self.send(Event::Orphaned(ended.describe()));
        }
        let now = Instant::now();
        self.send(Event::Check(self.connection.unreachable()));
        self.respond(poll);
        poll.clear();
        let due = self.connection.watch(poll).min(self.responder.watch(poll));
        due.min(self.will.wake_at()).min(self.policy.wake_at(now))
    }

    fn keep_will(&mut self) {
        let here = self.policy.position(&self.readings());
        let send = |lifeline: &mut Lifeline| lifeline.send(self.policy.replicas());
        if let Some(words) = self.will.advance(&here, self.connection.lifeline(), send) {
            self.send(Event::Dying(Box::new(words)));
        }
    }

    /// Serves `unhang status`.
    fn respond(&mut self, poll: &Poll) {
        let (policy, readings) = (&self.policy, self.readings());
        let sampler = self.sampler();
        let lifeline = self.connection.lifeline();
        let run = lifeline.as_ref().and_then(|lifeline| lifeline.run());
        let identity = inquiry::identity(policy, self.launch, run);
        let standing = || inquiry::standing(policy, &readings, self.startup.as_ref());
        let probe = inquiry::probe(policy, &readings, sampler, &self.prober);
        let is_asked = (self.responder).advance(poll, identity, lifeline, standing, probe);
        if is_asked && inquiry::can_probe() {
            self.send(Event::Asked);
        }
        self.connection
            .with_lifeline(|lifeline| lifeline.send(self.policy.replicas()));
    }

    pub(super) fn set_label(&mut self, label: String) {
        self.policy.set_label(label);
    }

    pub fn watch_signals(&self) {
        if !self.policy.is_over() {
            signals::watch();
        }
    }

    pub fn say(&self, message: &str) {
        self.output.say(self.scope.as_deref(), message);
        if self.launcher_drops_output {
            self.output.hand_to_launcher();
        }
    }

    /// The innermost guard's hook of some kind.
    fn hook<T: Clone>(&self, of: impl Fn(&Member) -> &Option<T>) -> Option<T> {
        self.members
            .iter()
            .rev()
            .find_map(|member| of(member).clone())
    }

    pub fn sampler(&self) -> Option<Sampler> {
        self.hook(|member| &member.sampler)
    }

    /// Whether a guard that this thread enters is part of this job. One that another thread enters
    /// during `clean` is not: the job has told its ranks that it has finished.
    pub fn takes_new_guards(&self) -> bool {
        !self.policy.is_cleaning()
            || self
                .members
                .iter()
                .any(|member| member.was_left_by_this_thread())
    }

    /// False if the last job has yet to leave the lifeline, or is about to end this runtime.
    pub(super) fn admit(&mut self, member: &Arc<Member>, settings: &Settings) -> bool {
        if !self.takes_new_guards() {
            self.leave_lifeline();
            if self.has_lifeline() || self.members.is_empty() {
                return false;
            }
            STEPS.get().reset();
            self.send(Event::StartOver);
        }
        self.members.push(Arc::clone(member));
        self.report_path = settings.report_path.clone().or(self.report_path.take());
        self.scope = settings.scope.clone().or(self.scope.take());
        self.apply_settings();
        signals::prepare_thread();
        true
    }

    /// The caller has a reference of its own.
    pub fn remove(&mut self, member: &Arc<Member>) {
        self.members.retain(|other| !Arc::ptr_eq(other, member));
        self.apply_settings();
    }

    fn apply_settings(&mut self) {
        let all = || self.members.iter().filter_map(|member| member.settings());
        signals::set_stops(all().fold(0, |signals, settings| signals | settings.stop_signals));
        if let Some(limits) = all().next_back().map(|innermost| innermost.limits) {
            self.will
                .take_last_words(&limits, self.connection.is_open());
            self.send(Event::Configure(limits));
        }
    }

    /// Gives the new lifeline's card, and the rendezvous to drop once the lock has been let go.
    pub(super) fn open_lifeline(
        &mut self,
        rank: &Rank,
        generation: u32,
        meeting: &Meeting,
        network: &NetworkOptions,
    ) -> Option<(String, Option<Meeting>)> {
        self.send(Event::Connect(rank.clone(), generation));
        let opened = match rank.world_size {
            Some(1) => return None,
            Some(size) => Lifeline::open(rank.rank, size, network, self.policy.replicas()),
            None => Err(Error::fixed(
                Status::Unavailable,
                "the world size is unknown; set WORLD_SIZE, or pass the rank",
            )),
        };
        let mut lifeline = opened.map_err(|why| self.work_locally(why)).ok()?;
        self.will.leave_with(&mut lifeline);
        self.will.take_last_words(self.policy.limits(), true);
        signals::prepare_thread();
        Some((
            lifeline.card().to_text(),
            self.connection.open(lifeline, meeting.clone()),
        ))
    }

    pub(super) fn leave_lifeline(&mut self) {
        self.connection.leave(None);
    }

    /// Says why there is no lifeline, and goes on without one.
    pub fn work_locally(&mut self, why: Error) {
        let kind = if why.status() == Status::Invalid {
            "error: "
        } else {
            ""
        };
        let (rank, why) = (
            self.policy.rank().rank,
            Error::new(why.status(), text::one_line(why.message())),
        );
        self.say(&format!(
            "{kind}rank {rank} has no lifeline, so it cannot tell or hear the other ranks: {why}"
        ));
        self.connection.leave(Some(why));
    }

    /// Whether all ranks have joined, or `None` while they still may.
    pub fn lifeline_outcome(&self) -> Option<Result<()>> {
        let replica = self.policy.replica();
        match self.policy.rank().world_size {
            Some(1) => Some(Ok(())),
            Some(size) if self.has_lifeline() => {
                (replica.joined().covers(size) && replica.conflict().is_none()).then_some(Ok(()))
            }
            _ => Some(Err(self.connection.trouble().cloned().unwrap_or(
                Error::fixed(Status::Unavailable, "the guard has no lifeline"),
            ))),
        }
    }

    /// Which ranks have not joined, and what to check.
    pub fn absentees(&self) -> String {
        let all = RankSet::all(self.policy.rank().world_size.unwrap_or(0));
        format!(
            "{}; {}",
            all.without(self.policy.replica().joined()),
            self.connection.advice()
        )
    }

    /// Starts to take this rank's card away, and gives the executor that does it.
    pub(super) fn withdraw(&self) -> Executor {
        self.connection.withdraw();
        self.connection.executor().clone()
    }

    /// Closes the socket of `unhang status`. Gives the wait for a snapshot that is under way.
    pub(super) fn stop_responding(&mut self) -> impl FnOnce(Deadline) + use<> {
        self.responder.close()
    }

    pub(super) fn canceller(&self) -> Executor {
        self.canceller.clone()
    }

    /// Gives the executors to wait for, and what to drop afterwards, as it may run the user's code.
    pub(super) fn dismantle(&mut self) -> (Vec<Executor>, impl Sized + use<>) {
        self.watchdog.dismiss();
        self.will.close();
        let own = [
            self.connection.executor(),
            &self.prober,
            &self.examiner,
            &self.canceller,
            &self.dumper,
            &self.saver,
        ]
        .map(Clone::clone);
        let executors = [&self.output.executors()[..], &own].concat();
        (
            executors,
            (
                std::mem::take(&mut self.members),
                self.connection.take_meeting(),
            ),
        )
    }
}
