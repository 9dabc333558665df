//! Reads the threads' stacks, the cheapest and surest first: Python, return addresses, names, lines.
//!
//! No thread is stopped. One whose CPU clock stood still while it was read has not moved, so all
//! that was read of it belongs together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::elf::{Bytes, Module, Modules};
use super::findings::{Call, Seen, cut_middle};
use super::helper::{Step, TOO_SLOW, Work};
use super::library;
use super::native::{self, NativeStack, Registers, Unwinder};
use super::options::{Native, Options};
use super::python::{Python, PythonStack, ThreadState};
use super::snapshot::{Gap, Stack, State};
use super::tasks::Task;
use crate::Deadline;
use crate::os::interrupt;

/// How often a thread that keeps waking is unwound.
const TRIES: usize = 4;
/// How long a running thread is given to get a core, and so to take a signal or fall asleep.
const TURN: Duration = Duration::from_millis(200);
/// A thread that has had its core after this many pauses, and was never asleep, is not polling.
const CHANCES_TO_SLEEP: u32 = 8;
const PAUSE: Duration = Duration::from_micros(500);

struct Observer<'a> {
    work: &'a Work,
    options: &'a Options,
    modules: &'a Modules,
    python: Option<Python>,
    states: BTreeMap<u32, Vec<ThreadState>>,
    unwinder: Unwinder<'a>,
    /// The addresses whose names have been looked up.
    named: BTreeSet<u64>,
    /// The caller's frames below this address are the snapshot's own.
    caller_frame: u64,
}

pub fn observe(work: &Work, options: &Options, caller_frame: u64) {
    if !work.may(&Step::Threads) {
        return;
    }
    let mut modules = Modules::default();
    if options.native != Native::None || !Python::is_located() {
        match Modules::read() {
            Ok(read) => modules = read,
            Err(why) => work.lacks(Gap::Threads(format!("/proc/self/maps: {why}"))),
        }
    }
    let mut observer = Observer {
        work,
        options,
        modules: &modules,
        python: None,
        states: BTreeMap::new(),
        unwinder: Unwinder::new(&modules),
        named: BTreeSet::new(),
        caller_frame,
    };
    observer.find_python();
    observer.each_thread(&Step::Threads, |observer, seen| observer.look(seen, None));
    if options.native != Native::None {
        observer.each_thread(&Step::Unwinding, Observer::unwind);
        observer.name_addresses();
    }
    // Last, as a thread that spins is waited for in vain.
    if options.native == Native::Sleeping {
        observer.unwind_pollers();
        observer.name_addresses();
    }
}

impl<'a> Observer<'a> {
    fn find_python(&mut self) {
        let Some((version, python)) = Python::find(self.modules) else {
            return;
        };
        let why = |why| Gap::PythonFrames(format!("this is Python {version}, and {why}"));
        self.python = python.map_err(|it| self.work.lacks(why(it))).ok();
        self.work.findings().python = Some(version);
        self.states = self
            .python
            .as_ref()
            .map(Python::threads)
            .unwrap_or_default();
        let holders = self.states.keys().filter(|&&id| self.holds_gil(id));
        let holders: Vec<_> = holders.collect();
        // The sort is stable, so the order that there is breaks ties.
        self.work.findings().threads.sort_by_key(|it| {
            let is_idle = it.task.state == State::Sleeping && !holders.contains(&&it.task.id);
            (
                !it.thread.is_main,
                is_idle,
                !self.states.contains_key(&it.task.id),
            )
        });
    }

    fn holds_gil(&self, id: u32) -> bool {
        let both = self.python.as_ref().zip(self.states.get(&id));
        both.is_some_and(|(python, states)| states.iter().any(|it| python.holds_gil(it)))
    }

    fn each_thread(&mut self, step: &Step, read: impl Fn(&mut Self, &mut Seen)) {
        let count = self.work.findings().threads.len();
        for index in 0..count.min(self.options.max_threads) {
            if !self.work.may(step) {
                return;
            }
            let mut seen = self.work.findings().threads[index].clone();
            read(self, &mut seen);
            self.work.findings().threads[index] = seen;
        }
    }

    /// Brings the thread up to date, with the native frames that `unwind` gives below a boundary.
    fn look(&mut self, seen: &mut Seen, unwind: Option<(Registers, Bytes)>) {
        if unwind.is_none() {
            refresh(&mut seen.task);
        }
        let (task, thread) = (&seen.task, &mut seen.thread);
        thread.sleeps_in = task.sleeps_in();
        thread.holds_gil = self.holds_gil(task.id);
        let mut python = PythonStack::default();
        if let Some((interpreter, states)) = self.python.as_mut().zip(self.states.get(&task.id)) {
            // A thread has a state in each interpreter that it is in, and for one that it starts.
            let mut stacks = states
                .iter()
                .map(|it| interpreter.stack(it, || task.has_run()));
            python = (stacks.find(|it| it.is_torn || !it.frames.is_empty())).unwrap_or_default();
            let name = || states.iter().find_map(|it| interpreter.name(it));
            if let Some(name) = unwind.is_none().then(name).flatten() {
                thread.name = name;
            }
        }
        let mut native = NativeStack::default();
        let mut lacks_outer_frames = python.lacks_outer_frames;
        if let Some((registers, stack)) = unwind.filter(|_| !python.is_torn) {
            let boundary = python.native_boundary.unwrap_or(u64::MAX);
            native = self.unwinder.unwind(registers, &stack, boundary);
            lacks_outer_frames |= !native.is_whole && python.frames.is_empty();
            (native.frames).retain(|&(_, end)| !thread.is_caller || end > self.caller_frame);
        }
        thread.stack = Stack {
            lacks_outer_frames,
            is_torn: python.is_torn,
            ..Stack::default()
        };
        let addresses = native.frames.iter().rev().map(|it| Err(it.0));
        let mut calls: Vec<_> = python.frames.iter().map(Ok).chain(addresses).collect();
        cut_middle(&mut calls, &mut thread.stack.cut, self.options.max_frames);
        let calls = calls.into_iter();
        seen.calls = (calls
            .map(|it| it.map_or_else(Call::Native, |it| Call::Python((**it).clone()))))
        .collect();
    }

    fn unwind(&mut self, seen: &mut Seen) {
        let turn = Deadline::after(TURN).min(self.work.deadline);
        for _ in 0..TRIES {
            let mut next = seen.clone();
            refresh(&mut next.task);
            while next.thread.is_caller && next.task.sleep.is_none() && !turn.has_passed() {
                std::thread::sleep(Duration::from_micros(200));
                refresh(&mut next.task);
            }
            let Task { id, sleep, .. } = next.task;
            let start = if let Some(it) = sleep {
                let registers = Registers::of_sleeper(it.pc, it.sp, it.call.is_some());
                (registers, Bytes::memory())
            } else if self.options.native == Native::All && next.task.state == State::Running {
                let Some(it) = interrupt::sample(id, next.task.blocked_signals, turn) else {
                    let why = "a running thread could not be signalled, or did not answer";
                    return self.work.lacks(Gap::NativeFrames(why.to_owned()));
                };
                let stack = Bytes::copy(it.stack, it.stack_start);
                (Registers::all(it.pc, it.registers), stack)
            } else {
                return;
            };
            self.look(&mut next, Some(start));
            if sleep.is_none() || !next.task.has_run() {
                *seen = next;
                for (module, addresses) in self.by_module(std::slice::from_ref(seen)) {
                    let names = native::from_exports(module, &addresses, false);
                    self.work.findings().names.extend(names);
                }
                return;
            }
        }
    }

    /// A thread that polls is awake now and then, and for long if it has to wait for a core. So those
    /// that have no frames at all get a moment to fall asleep, all in one wait.
    fn unwind_pollers(&mut self) {
        let work = self.work;
        // Half is left for their names.
        let time_left = work.deadline.remaining();
        let turn = Deadline::after(time_left.map_or(TURN, |left| TURN.min(left / 2)));
        let has_no_frames = |&index: &usize| {
            let seen = &work.findings().threads[index];
            seen.calls.is_empty() && seen.task.state != State::Exited
        };
        let count = work.findings().threads.len().min(self.options.max_threads);
        let awake = (0..count).filter(has_no_frames);
        let mut chances = Vec::from_iter(awake.map(|index| (index, CHANCES_TO_SLEEP)));
        while !chances.is_empty() {
            std::thread::sleep(PAUSE);
            chances.retain_mut(|(index, left)| {
                if turn.has_passed() || !work.may(&Step::Unwinding) {
                    return false;
                }
                let mut seen = work.findings().threads[*index].clone();
                let waits_for_core = seen.task.state == State::Running && !seen.task.has_run();
                *left -= u32::from(!waits_for_core);
                self.look(&mut seen, None);
                self.unwind(&mut seen);
                work.findings().threads[*index] = seen;
                *left > 0 && has_no_frames(index)
            });
        }
    }

    /// The threads' addresses that are yet to be named in each module, the user's modules first.
    fn by_module(&self, threads: &[Seen]) -> Vec<(&'a Module, Vec<u64>)> {
        let mut modules = BTreeMap::new();
        for call in threads.iter().flat_map(|it| &it.calls) {
            if let Call::Native(address) = *call
                && !self.named.contains(&address)
                && let Some(module) = self.modules.at(address)
            {
                let entry = modules.entry(module.start());
                entry.or_insert((module, Vec::new())).1.push(address);
            }
        }
        let mut modules: Vec<_> = modules.into_values().collect();
        modules.sort_by_cached_key(|it| library::has_module(&it.0.path));
        modules
    }

    /// The user's lines come before any library's file.
    fn name_addresses(&mut self) {
        if !self.options.symbols {
            return;
        }
        let (work, mut exported) = (self.work, Vec::new());
        let modules = self.by_module(&work.findings().threads);
        for (module, addresses) in modules {
            if work.may(&Step::Unwinding) {
                let names = native::from_exports(module, &addresses, true);
                work.findings().names.extend(names.clone());
                // The vDSO has no file.
                exported.extend(module.path.is_absolute().then_some((module, names)));
            }
            self.named.extend(addresses);
        }
        let is_library = |(module, _): &(&Module, _)| library::has_module(&module.path);
        let (libraries, own) = exported.into_iter().partition(is_library);
        self.name_from_files(own);
        self.name_from_files(libraries);
    }

    fn name_from_files(&self, exported: Vec<(&Module, native::Names)>) {
        let (work, mut files) = (self.work, Vec::new());
        let publish = |names: &native::Names| work.findings().names.extend(names.clone());
        let step_of = |module: &Module| Step::File(module.path.clone());
        for (module, mut names) in exported {
            if work.may(&step_of(module)) {
                let file = native::with_symbols(module, &mut names, work.deadline);
                publish(&names);
                match file {
                    Some(file) => files.push((module, file, names)),
                    None if work.deadline.has_passed() => work.lacks(step_of(module).gap(TOO_SLOW)),
                    None => work.lacks(step_of(module).gap("failed, or it has been replaced")),
                }
            }
        }
        for (module, file, mut names) in files {
            let has_lines = file.has(".debug_info") && !library::is_own_module(&module.path);
            if has_lines && work.may(&step_of(module)) {
                native::with_lines(module, &file, &mut names);
                publish(&names);
                if file.is_spent() {
                    work.lacks(step_of(module).gap(TOO_SLOW));
                }
            }
        }
    }
}

fn refresh(task: &mut Task) {
    // One that is on its way to sleep has not used the CPU, by the clock, when it gets there.
    if task.state == State::Running || task.has_run() {
        *task = Task::read(task.id).unwrap_or_else(|| Task {
            state: State::Exited,
            sleep: None,
            ..task.clone()
        });
    }
}
