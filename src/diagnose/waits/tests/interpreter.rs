//! Runs a program of collectives, sends and receives as an engine would, one random step at a time,
//! and records it with the real recorder. It shares no reasoning with the diagnosis.

use fastrand::Rng;

use crate::calls::{
    CallState, Doubt, Doubts, Entry, Group, GroupRecord, Operation, Recorder, Ticket,
};

#[derive(Clone, Copy, Debug)]
pub struct Action {
    pub group: usize,
    /// What the engine sees, and a feed records.
    pub entry: Entry,
    /// A send that ends before it is received, or a collective that ends once its data is there.
    pub is_eager: bool,
}

#[derive(Clone, Debug)]
pub enum Instruction {
    Call(Action),
    Start(Action),
    WaitAll,
    WaitAny,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub world_size: u32,
    pub groups: Vec<Vec<u32>>,
    /// Each thread's rank and code.
    pub threads: Vec<(u32, Vec<Instruction>)>,
}

struct Request {
    rank: u32,
    action: Action,
    ticket: Ticket,
    /// A collective's place in its group's order.
    place: usize,
    is_matched: bool,
    is_complete: bool,
}

#[derive(Default)]
struct Thread {
    next: usize,
    started: Vec<usize>,
    awaited: Vec<usize>,
    takes_any: bool,
}

#[derive(Clone, Copy)]
enum Step {
    Run(usize),
    /// It takes as long as the scheduler likes, which makes a long transfer.
    Complete(usize),
}

pub struct Machine<'a> {
    program: &'a Program,
    /// By group, and by rank in it.
    recorders: Vec<Vec<Recorder>>,
    collectives: Vec<Vec<Vec<usize>>>,
    requests: Vec<Request>,
    threads: Vec<Thread>,
}

impl<'a> Machine<'a> {
    pub fn new(program: &'a Program) -> Self {
        let groups = program.groups.iter();
        Self {
            program,
            recorders: groups
                .clone()
                .map(|it| it.iter().map(|_| Recorder::default()).collect())
                .collect(),
            collectives: groups.map(|it| vec![Vec::new(); it.len()]).collect(),
            requests: Vec::new(),
            threads: program.threads.iter().map(|_| Thread::default()).collect(),
        }
    }

    fn position(&self, group: usize, rank: u32) -> Option<usize> {
        self.program.groups[group].iter().position(|&it| it == rank)
    }

    fn recorder(&self, group: usize, rank: u32) -> &Recorder {
        &self.recorders[group][self.position(group, rank).unwrap()]
    }

    /// A rank with two threads says so from the start: no record can foresee a thread's first call.
    pub fn record(&self, group: usize, rank: u32) -> Option<GroupRecord> {
        let position = self.position(group, rank)?;
        let mut progress = self.recorders[group][position].read();
        if self
            .program
            .threads
            .iter()
            .filter(|it| it.0 == rank)
            .count()
            > 1
        {
            progress.doubts |= Doubt::OtherThread;
        }
        let (name, members) = (
            group.to_string(),
            self.program.groups[group].iter().copied().collect(),
        );
        Some(GroupRecord {
            group: Group { name, members },
            rank: position as u32,
            progress,
        })
    }

    pub fn has_finished(&self, rank: u32) -> bool {
        let mut threads = self.program.threads.iter().zip(&self.threads);
        threads
            .all(|((its, code), at)| *its != rank || at.next == code.len() && at.awaited.is_empty())
    }

    /// Whether every member has made this collective, and not all the same one.
    pub fn is_mismatched(&self, group: usize, number: u64) -> bool {
        let made = self.collectives[group].iter();
        let made = made.map(|it| Some(&self.requests[*it.get(number as usize - 1)?].action.entry));
        let made: Option<Vec<_>> = made.collect();
        made.is_some_and(|made| made.iter().any(|a| made.iter().any(|b| !agree(a, b))))
    }

    /// How far a rank's threads have come.
    pub fn place(&self, rank: u32) -> Vec<(usize, bool)> {
        let threads = self.program.threads.iter().zip(&self.threads);
        threads
            .filter(|(it, _)| it.0 == rank)
            .map(|(_, at)| (at.next, at.awaited.is_empty()))
            .collect()
    }

    /// Makes one step, and says whether any could be made. `is_lazy` puts transfers off.
    pub fn step(&mut self, random: &mut Rng, is_lazy: bool) -> bool {
        let runs = (0..self.threads.len()).filter(|&it| self.can_run(it));
        let mut steps: Vec<_> = runs.map(Step::Run).collect();
        if steps.is_empty() || !is_lazy {
            steps.extend(
                (0..self.requests.len())
                    .filter(|&it| self.can_complete(it))
                    .map(Step::Complete),
            );
        }
        match random.choice(steps) {
            Some(Step::Run(thread)) => self.run(thread),
            Some(Step::Complete(request)) => self.requests[request].is_complete = true,
            None => return false,
        }
        true
    }

    fn can_run(&self, index: usize) -> bool {
        let thread = &self.threads[index];
        let mut complete = thread
            .awaited
            .iter()
            .map(|&it| self.requests[it].is_complete);
        match thread.awaited.is_empty() {
            true => thread.next < self.program.threads[index].1.len(),
            false if thread.takes_any => complete.any(|it| it),
            false => complete.all(|it| it),
        }
    }

    fn can_complete(&self, index: usize) -> bool {
        let Request { action, place, .. } = &self.requests[index];
        let (request, own) = (&self.requests[index], &action.entry);
        if request.is_complete {
            return false;
        } else if own.doubts.has(Doubt::OwnLimit) {
            return true;
        } else if !own.operation.is_collective() {
            return request.is_matched || own.operation == Operation::Send && action.is_eager;
        }
        let me = self.position(action.group, request.rank).unwrap() as u32;
        let is_needed = |member: u32| match own.operation {
            _ if !action.is_eager => true,
            Operation::Broadcast | Operation::Scatter => own.peer == Some(member),
            Operation::Reduce | Operation::Gather => own.peer == Some(me),
            Operation::Scan => member < me,
            _ => !own.doubts.has(Doubt::MayNotWait) || member == 0,
        };
        (0..)
            .zip(&self.collectives[action.group])
            .all(|(member, made)| {
                let theirs = made.get(*place).map(|&it| &self.requests[it].action.entry);
                !is_needed(member) || theirs.is_some_and(|theirs| agree(own, theirs))
            })
    }

    fn run(&mut self, index: usize) {
        let (rank, code) = &self.program.threads[index];
        let mut thread = std::mem::take(&mut self.threads[index]);
        if thread.awaited.is_empty() {
            thread.takes_any = matches!(code[thread.next], Instruction::WaitAny);
            match code[thread.next] {
                Instruction::Call(action) => thread.awaited.push(self.post(*rank, action)),
                Instruction::Start(action) => thread.started.push(self.post(*rank, action)),
                _ => thread.awaited = std::mem::take(&mut thread.started),
            }
            thread.next += 1;
            for &request in &thread.awaited {
                self.mark(request, CallState::Blocked, thread.takes_any);
            }
        } else {
            for request in std::mem::take(&mut thread.awaited) {
                if self.requests[request].is_complete {
                    // A receive that gave up takes nothing later.
                    let taker = &mut self.requests[request];
                    let gave_up =
                        taker.action.entry.operation == Operation::Receive && !taker.is_matched;
                    taker.is_matched |= gave_up;
                    let (group, rank) = (taker.action.group, taker.rank);
                    if gave_up {
                        self.recorder(group, rank).doubt(Doubt::Incomplete.into());
                    }
                    self.mark(request, CallState::Done, false);
                } else {
                    self.mark(request, CallState::Pending, false);
                    thread.started.push(request);
                }
            }
        }
        self.threads[index] = thread;
    }

    fn mark(&self, request: usize, state: CallState, takes_any: bool) {
        let Request {
            rank,
            action,
            ticket,
            ..
        } = &self.requests[request];
        let any = if takes_any {
            Doubt::AnyRequest.into()
        } else {
            Doubts::NONE
        };
        assert!(self.recorder(action.group, *rank).update(
            *ticket,
            state,
            action.entry.doubts | any
        ));
    }

    fn post(&mut self, rank: u32, action: Action) -> usize {
        let entry = Entry {
            state: CallState::Pending,
            ..action.entry
        };
        let (index, me) = (
            self.requests.len(),
            self.position(action.group, rank).unwrap(),
        );
        self.requests.push(Request {
            rank,
            action,
            ticket: self.recorder(action.group, rank).add(&entry),
            place: self.collectives[action.group][me].len(),
            is_matched: false,
            is_complete: false,
        });
        if entry.operation.is_collective() {
            self.collectives[action.group][me].push(index);
        } else if let Some(other) =
            (0..index).find(|&it| self.pair(it, index) || self.pair(index, it))
        {
            self.requests[other].is_matched = true;
            self.requests[index].is_matched = true;
        }
        index
    }

    fn pair(&self, send: usize, receive: usize) -> bool {
        let [send, receive] = [send, receive].map(|it| &self.requests[it]);
        let (sent, wanted) = (&send.action.entry, &receive.action.entry);
        let members = &self.program.groups[send.action.group];
        (sent.operation, wanted.operation) == (Operation::Send, Operation::Receive)
            && send.action.group == receive.action.group
            && !send.is_matched
            && !receive.is_matched
            && sent
                .peer
                .is_some_and(|peer| members[peer as usize] == receive.rank)
            && wanted
                .peer
                .is_none_or(|peer| members[peer as usize] == send.rank)
            && wanted.tag.is_none_or(|tag| sent.tag == Some(tag))
    }
}

/// A size of 0 stands for one that may differ.
fn agree(a: &Entry, b: &Entry) -> bool {
    (a.operation, a.peer, a.datatype) == (b.operation, b.peer, b.datatype)
        && (a.bytes == b.bytes || a.bytes == 0 || b.bytes == 0)
}
