//! Processes, each on a host of its own, and the faults that can be dealt to them.
//!
//! A process does the least that a guard must: it publishes and looks up cards, posts lost ranks,
//! says that it has heard a cause, and answers surveys. All other news is kept for the caller.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::network::{Event, Host, Network, Shared, Traffic};
use crate::lifeline::news::News;
use crate::lifeline::node::Lifeline;
use crate::lifeline::overlay::Memory;
use crate::lifeline::replica::Replicas;
use crate::lifeline::transport::NetworkOptions;
use crate::lifeline::wire::{Card, Cause, CauseKind, Fact, Position, RankSet};
use crate::os::poll::Poll;
use crate::sync::plain::lock;

/// How long a process takes to wake. What arrives meanwhile is served in the same turn.
const WAKING: Duration = Duration::from_micros(200);
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

/// Processes are numbered as they are made, so those of the first job have their ranks.
pub type ProcessId = u32;

type Answerer = Box<dyn FnMut(u32, &[u8]) -> Option<Vec<Vec<u8>>>>;

#[derive(Default)]
struct Process {
    rank: u32,
    world_size: u32,
    guards_entered: u32,
    memory: Memory,
    lifeline: Option<Lifeline>,
    replicas: Replicas,
    news: Vec<News>,
    is_stopped: bool,
    leave_by: Option<Duration>,
    next_turn: Option<Duration>,
    /// Lookups run one after another.
    lookups_end: Duration,
    lookups: Vec<u32>,
    found: Vec<Card>,
}

pub struct Simulation {
    pub options: NetworkOptions,
    /// While it is down, a lookup finds nothing.
    pub is_rendezvous_up: bool,
    /// Given a rank and a question, it answers at once, or leaves the question as news.
    pub answerer: Answerer,
    network: Shared,
    processes: Vec<Process>,
    rendezvous: BTreeMap<u32, Card>,
    most_neighbours: usize,
}

/// A failure of that rank. The one with the earliest time wins.
pub fn error_of(rank: u32, time: Duration) -> Cause {
    Cause {
        is_symptom: false,
        time_us: time.as_micros() as u64,
        rank,
        reporter: rank,
        kind: CauseKind::Error,
        host: String::new(),
        step: None,
        collectives: None,
        message: String::new(),
        traceback: String::new(),
    }
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        Self {
            options: NetworkOptions::default(),
            is_rendezvous_up: true,
            answerer: Box::new(|_, _| None),
            network: Arc::new(Mutex::new(Network::new(seed))),
            processes: Vec::new(),
            rendezvous: BTreeMap::new(),
            most_neighbours: 0,
        }
    }

    /// Makes the processes of a job, in no guard yet. All jobs share one rendezvous.
    pub fn spawn(&mut self, world_size: u32) -> std::ops::Range<ProcessId> {
        let first = self.processes.len() as u32;
        self.processes.extend((0..world_size).map(|rank| Process {
            rank,
            world_size,
            ..Process::default()
        }));
        first..first + world_size
    }

    /// Enters the process's next guard, once it has left the last.
    pub fn enter(&mut self, id: ProcessId) {
        while self.processes[id as usize].leave_by.is_some() && !self.is_stopped(id) {
            self.run_for(Duration::from_millis(1));
        }
        let process = &mut self.processes[id as usize];
        (process.lifeline, process.leave_by) = (None, None);
        process.replicas = Replicas::new(process.guards_entered);
        process.guards_entered += 1;
        let host = Arc::new(Host(self.network.clone(), id));
        let (rank, memory) = (process.rank, process.memory.clone());
        process.lifeline = Lifeline::open_on(
            host,
            memory,
            rank,
            process.world_size,
            &self.options,
            &mut process.replicas,
        )
        .ok();
        self.rendezvous.extend(
            process
                .lifeline
                .iter()
                .map(|lifeline| (rank, lifeline.card().clone())),
        );
        self.wake(id, self.now());
    }

    /// Acts as the process's guard, then sends. `None` if it is in no guard, or is stopped.
    pub fn act<T>(
        &mut self,
        id: ProcessId,
        body: impl FnOnce(&mut Lifeline, &mut Replicas) -> T,
    ) -> Option<T> {
        let process = &mut self.processes[id as usize];
        let lifeline = process.lifeline.as_mut().filter(|_| !process.is_stopped)?;
        let outcome = body(lifeline, &mut process.replicas);
        lifeline.send(&mut process.replicas);
        self.wake(id, self.now());
        Some(outcome)
    }

    pub fn post(&mut self, id: ProcessId, fact: Fact) {
        self.act(id, |_, replicas| replicas.own_mut().post(fact));
    }

    /// Finishes the guard, and says goodbye.
    pub fn finish(&mut self, id: ProcessId) {
        let finished = self.act(id, |lifeline, replicas| {
            replicas
                .own_mut()
                .post(Fact::Finished(RankSet::of(lifeline.card().rank)));
            lifeline.leave();
        });
        if finished.is_some() {
            let by = self.now() + GOODBYE_PATIENCE;
            self.processes[id as usize].leave_by.get_or_insert(by);
        }
    }

    pub fn kill(&mut self, id: ProcessId) {
        let process = &mut self.processes[id as usize];
        (process.lifeline, process.leave_by) = (None, None);
    }

    /// As SIGSTOP and SIGCONT do.
    pub fn set_stopped(&mut self, id: ProcessId, is_stopped: bool) {
        self.processes[id as usize].is_stopped = is_stopped;
        self.wake(id, self.now());
    }

    pub fn reset_connections(&mut self, id: ProcessId) {
        lock(&self.network).reset(id);
    }

    /// As a program does that closes every descriptor. It listens again in time.
    pub fn close_connections(&mut self, id: ProcessId) {
        lock(&self.network).close_behind_the_back(id);
    }

    /// Cuts these processes off from the others, until `heal`.
    pub fn partition(&mut self, side: RankSet) {
        lock(&self.network).partition(side, self.options.unreachable);
    }

    pub fn heal(&mut self) {
        lock(&self.network).heal();
    }

    /// Each packet takes from a quarter of `longest` to all of it. It starts at 0.4 ms.
    pub fn set_delay(&mut self, longest: Duration) {
        lock(&self.network).delay = longest;
    }

    pub fn now(&self) -> Duration {
        lock(&self.network).now
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.network).traffic
    }

    /// The most that any process has had at once.
    pub fn most_neighbours(&self) -> usize {
        self.most_neighbours
    }

    pub fn lifeline(&self, id: ProcessId) -> Option<&Lifeline> {
        self.processes[id as usize].lifeline.as_ref()
    }

    pub fn is_stopped(&self, id: ProcessId) -> bool {
        self.processes[id as usize].is_stopped
    }

    pub fn replicas(&self, id: ProcessId) -> &Replicas {
        &self.processes[id as usize].replicas
    }

    pub fn news(&self, id: ProcessId) -> &[News] {
        &self.processes[id as usize].news
    }

    /// Runs until `is_done`, which is asked every millisecond or so, and gives the time taken.
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&Self) -> bool,
    ) -> Option<Duration> {
        let start = self.now();
        while !is_done(self) {
            let taken = self.now() - start;
            if taken >= limit {
                return None;
            }
            self.run_for((taken / 50).max(Duration::from_millis(1)));
        }
        Some(self.now() - start)
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now() + time;
        loop {
            let mut network = lock(&self.network);
            let Some(event) = network.next_event(end) else {
                return;
            };
            let now = network.now;
            let woken = match event {
                Event::Arrival(socket, packet) => network.deliver(socket, packet),
                Event::Outage(began) => {
                    network.time_out(began);
                    None
                }
                Event::Lookup(id, rank) => {
                    let process = &mut self.processes[id as usize];
                    process.lookups.retain(|&other| other != rank);
                    let card = self.rendezvous.get(&rank).filter(|_| self.is_rendezvous_up);
                    process.found.extend(card.cloned());
                    card.map(|_| id)
                }
                Event::Wake(id) => Some(id),
                Event::Turn(id) => {
                    drop(network);
                    if self.processes[id as usize]
                        .next_turn
                        .take_if(|at| *at == now)
                        .is_some()
                    {
                        self.turn(id, now);
                    }
                    continue;
                }
            };
            drop(network);
            woken.into_iter().for_each(|id| self.wake(id, now));
        }
    }

    fn wake(&mut self, id: ProcessId, at: Duration) {
        let (process, at) = (&mut self.processes[id as usize], at + WAKING);
        if process.next_turn.is_none_or(|next| at < next) {
            process.next_turn = Some(at);
            lock(&self.network).schedule(at, Event::Turn(id));
        }
    }

    fn turn(&mut self, id: ProcessId, now: Duration) {
        let process = &mut self.processes[id as usize];
        let Some(lifeline) = process.lifeline.as_mut().filter(|_| !process.is_stopped) else {
            return;
        };
        let (me, replicas, mut poll) = (process.rank, &mut process.replicas, Poll::default());
        process
            .found
            .drain(..)
            .for_each(|card| lifeline.learn(card));
        for news in lifeline.advance(&poll, replicas) {
            match &news {
                News::Wanted(ranks) => {
                    let mut network = lock(&self.network);
                    for &rank in ranks {
                        if !process.lookups.contains(&rank) {
                            process.lookups.push(rank);
                            process.lookups_end =
                                process.lookups_end.max(now) + network.one_way() * 2;
                            network.traffic.lookups += 1;
                            network.schedule(process.lookups_end, Event::Lookup(id, rank));
                        }
                    }
                    continue;
                }
                // After its goodbye a rank judges nobody.
                _ if process.leave_by.is_some() => continue,
                &News::Lost {
                    generation, rank, ..
                } => {
                    let cause = Cause {
                        kind: CauseKind::Lost,
                        reporter: me,
                        ..error_of(rank, now)
                    };
                    let facts = [
                        Fact::Cause(cause),
                        Fact::Lost(RankSet::of(rank)),
                        Fact::Gone(RankSet::of(rank)),
                    ];
                    replicas.of_mut(generation).into_iter().for_each(|replica| {
                        facts.iter().for_each(|fact| replica.post(fact.clone()))
                    });
                }
                &News::Survey { origin, number } => {
                    lifeline.answer_survey(
                        origin,
                        number,
                        vec![Position {
                            rank: me,
                            ..Position::default()
                        }],
                    );
                }
                News::Question { id, question, .. } => {
                    if let Some(items) = (self.answerer)(me, question) {
                        lifeline.answer(*id, items);
                    }
                }
                _ => {}
            }
            process.news.push(news);
        }
        if replicas.own().cause().is_some() {
            replicas.own_mut().post(Fact::Heard(RankSet::of(me)));
        }
        lifeline.send(replicas);
        self.most_neighbours = self.most_neighbours.max(lifeline.neighbours().count());
        if lifeline.has_left() || process.leave_by.is_some_and(|by| now >= by) {
            return self.kill(id);
        }
        let due = lifeline
            .watch(&mut poll)
            .map(|at| at - lock(&self.network).epoch);
        if let Some(due) = due.into_iter().chain(process.leave_by).min() {
            self.wake(id, due.max(now));
        }
    }
}
