//! Answers for one process: to its socket's clients, and to the other ranks over the lifeline.
//!
//! It never blocks, and has threads only while it looks or samples. Its owner polls for it. All who
//! ask meanwhile share the next snapshot, so no answer is older than its question.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::address::Identity;
use super::listener::{ClientId, Listener};
use super::observe::{self, Observation};
use super::protocol::{self, Question, Reply, Request, Roster};
use super::recording::{Recording, Wanted};
use super::sampling::Sampling;
use crate::diagnose::{Item, Life, Progress};
use crate::inspect::Native;
use crate::lifeline::{Lifeline, News, QueryId, RankSet};
use crate::os::poll::Poll;
use crate::{Deadline, calls};

/// After a snapshot it rests for as long as that took, within these bounds.
const REST: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

/// What the owner knows of its process.
pub struct Standing {
    pub progress: Progress,
    pub idle: Duration,
    pub life: Option<Life>,
    pub roster: Option<Roster>,
}

#[derive(Clone, Copy)]
enum Asker {
    Client(ClientId),
    Rank(QueryId),
}

/// What takes a thread to answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Look {
    Stacks(Native),
    Profile(Duration),
}

/// The clients of the question that is on the lifeline, and those who came after it had left.
#[derive(Default)]
struct Rounds {
    open: Option<(QueryId, Vec<ClientId>)>,
    next: Vec<ClientId>,
}

pub struct Responder {
    listener: Listener,
    wake: fn(),
    rounds: BTreeMap<Question, Rounds>,
    wanting_progress: Vec<Asker>,
    wanting_stacks: Vec<(Asker, Look)>,
    observation: Option<(Observation, Vec<Asker>)>,
    rest: Deadline,
    recording: Recording<Asker>,
    sampling: Sampling,
}

impl Responder {
    /// `wake` ends the owner's wait, from another thread.
    pub fn new(identity: Identity, wake: fn()) -> Self {
        let mut listener = Listener::default();
        listener.listen_as(identity);
        Self {
            listener,
            wake,
            rounds: BTreeMap::new(),
            wanting_progress: Vec::new(),
            wanting_stacks: Vec::new(),
            observation: None,
            rest: Deadline::Now,
            recording: Recording::new(),
            sampling: Sampling::default(),
        }
    }

    fn owe(&mut self, asker: Asker, question: Question) {
        match question {
            Question::Progress => self.wanting_progress.push(asker),
            Question::Stacks => self
                .wanting_stacks
                .push((asker, Look::Stacks(Native::Sleeping))),
            Question::Calls => self.recording.askers.push(asker),
            Question::Sample => {
                self.sampling.renew(false);
                self.wanting_progress.push(asker);
            }
            Question::Profile(milliseconds) => {
                let span = Duration::from_millis(milliseconds.into());
                self.wanting_stacks.push((asker, Look::Profile(span)));
            }
        }
    }

    /// Takes the news that is its own, and hands any other back.
    pub fn take(&mut self, news: News, standing: impl Fn() -> Standing) -> Option<News> {
        match news {
            News::Question { id, question, .. } => {
                // A question of a later release gets the least answer.
                let question = protocol::decode(&question).unwrap_or(Question::Progress);
                self.owe(Asker::Rank(id), question);
            }
            News::Answers { id, answers } => {
                let mut all = self.rounds.values_mut();
                let (_, clients) = all.find_map(|it| it.open.take_if(|(open, _)| *open == id))?;
                let (mut items, roster) = (answers.items, standing().roster);
                let cut = Item::Gap("the answer is cut, as the job has too many stacks".into());
                items.extend((!answers.cut.is_empty()).then(|| (cut.to_bytes(), answers.cut)));
                self.listener.reply(&clients, &Reply { items, roster });
            }
            other => return Some(other),
        }
        None
    }

    /// Puts waiting questions on the lifeline. With none, this process alone answers.
    fn pass_on(&mut self, mut lifeline: Option<&mut Lifeline>) {
        let mut alone = Vec::new();
        for (&question, rounds) in &mut self.rounds {
            let stranded = rounds.open.take_if(|_| lifeline.is_none());
            rounds.next.extend(stranded.into_iter().flat_map(|it| it.1));
            if rounds.open.is_none() && !rounds.next.is_empty() {
                let clients = std::mem::take(&mut rounds.next);
                let (bytes, limit) = (protocol::encode(&question), protocol::QUERY_PATIENCE);
                match lifeline.as_mut().map(|it| it.ask(bytes, limit)) {
                    Some(Ok(id)) => rounds.open = Some((id, clients)),
                    _ => alone.extend(clients.into_iter().map(|client| (client, question))),
                }
            }
        }
        for (client, question) in alone {
            self.owe(Asker::Client(client), question);
        }
    }

    /// Does what is due. Returns whether somebody is asking how far this process has come.
    /// `probe` must not block.
    pub fn advance(
        &mut self,
        poll: &Poll,
        identity: Identity,
        mut lifeline: Option<&mut Lifeline>,
        standing: impl Fn() -> Standing,
        probe: impl Fn(Wanted),
    ) -> bool {
        self.listener.listen_as(identity);
        for (id, request) in self.listener.advance(poll) {
            match request {
                Request::Job(question) => self.rounds.entry(question).or_default().next.push(id),
                Request::Process(question) => self.owe(Asker::Client(id), question),
                Request::Native => self
                    .wanting_stacks
                    .push((Asker::Client(id), Look::Stacks(Native::All))),
                Request::NativeSample => {
                    self.sampling.renew(true);
                    self.wanting_progress.push(Asker::Client(id));
                }
            }
        }
        self.pass_on(lifeline.as_deref_mut());
        let is_asked = !(self.wanting_progress.is_empty() && self.wanting_stacks.is_empty());
        let due = [
            (std::mem::take(&mut self.wanting_progress), Vec::new()),
            self.observe().unwrap_or_default(),
            self.recording.advance(identity.rank, self.wake, probe),
        ];
        for (askers, mut items) in due.into_iter().filter(|it| !it.0.is_empty()) {
            let Standing {
                progress,
                idle,
                life,
                roster,
            } = standing();
            items.extend([Item::Progress(progress), Item::idle(idle)]);
            items.extend(life.map(Item::Life));
            items.extend(calls::total().map(Item::CallCount));
            let items: Vec<_> = items.iter().map(Item::to_bytes).collect();
            let mut clients = Vec::new();
            for asker in askers {
                match (asker, &mut lifeline) {
                    (Asker::Client(id), _) => clients.push(id),
                    (Asker::Rank(id), Some(lifeline)) => lifeline.answer(id, items.clone()),
                    (Asker::Rank(_), None) => {}
                }
            }
            let own = |item| (item, RankSet::of(identity.rank));
            let items = items.into_iter().map(own).collect();
            self.listener.reply(&clients, &Reply { items, roster });
        }
        is_asked
    }

    /// Gives a snapshot that has ended, with its askers, or starts one that is due.
    fn observe(&mut self) -> Option<(Vec<Asker>, Vec<Item>)> {
        if let Some((observation, askers)) = &mut self.observation {
            if let Some(items) = observation.take() {
                let took = observation.started.elapsed();
                self.rest = Deadline::At(Instant::now() + took.clamp(REST.0, REST.1));
                return Some((std::mem::take(askers), items));
            }
            if !askers.is_empty() || !self.rest.has_passed() {
                return None;
            }
            if !observation.join(Deadline::Now) {
                self.rest = Deadline::after(REST.0);
                return None;
            }
        }
        self.observation = self.wanting_stacks.first().copied().map(|(_, look)| {
            let alike = self.wanting_stacks.extract_if(.., |it| it.1 == look);
            let askers = alike.map(|(asker, _)| asker).collect();
            let observation = match look {
                Look::Stacks(native) => {
                    Observation::start(move || observe::items(native), self.wake)
                }
                Look::Profile(span) => Observation::start(self.sampling.profile(span), self.wake),
            };
            (observation, askers)
        });
        None
    }

    /// Adds the descriptors to wait for, and gives the time by which to call `advance` anyway.
    pub fn watch(&self, poll: &mut Poll) -> Deadline {
        let due = self.listener.watch(poll).min(self.recording.due());
        due.min(match &self.observation {
            Some((_, askers)) if askers.is_empty() => self.rest,
            Some((observation, _)) if observation.is_done() => Deadline::Now,
            _ => Deadline::Never,
        })
    }

    /// Closes its sockets. Gives what is left to do: to wait for its thread.
    pub fn close(&mut self) -> impl FnOnce(Deadline) + use<> {
        self.listener = Listener::default();
        let observation = self.observation.take();
        let join_sampler = self.sampling.stop();
        move |deadline| {
            observation.map(|(mut it, _)| it.join(deadline));
            join_sampler(deadline);
        }
    }
}
