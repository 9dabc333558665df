//! Looks at the main thread many times a second, and names what it saw afterwards.
//!
//! A glimpse reads two small files and a copy of the stack. Unwinding rules and Python's frames are
//! looked up once.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::elf::{Bytes, Modules};
use super::findings::Findings;
use super::helper::{Step, Work};
use super::library;
use super::native::{self, Names, Registers, Unwinder};
use super::python::{Python, ThreadState};
use super::snapshot::{Frame, Gap, State};
use super::tasks::Task;
use crate::Deadline;
use crate::os::{interrupt, own_memory};
use crate::registry::activity::Activity;

const STACK_COPIED: usize = 64 << 10;
const GLIMPSES_KEPT: usize = 4096;
const TURN: Duration = Duration::from_millis(50);

/// Where the main thread was at one moment.
#[derive(Debug)]
pub struct Glimpse {
    /// Outermost first.
    pub python: Vec<Frame>,
    /// The native frames below those, outermost first.
    pub addresses: Vec<u64>,
    /// Whether it waited for one of unhang's stages.
    pub waits_for_stage: bool,
}

/// Takes glimpses of the main thread.
pub struct Sampler<'a> {
    python: Option<(Python, Vec<ThreadState>)>,
    unwinder: Unwinder<'a>,
    /// A Python frame goes by its address, as the interpreter's reader keeps each.
    known: BTreeMap<(Vec<usize>, Vec<u64>, bool), Arc<Glimpse>>,
}

impl Sampler<'_> {
    /// Runs `body` with one. Like any read of memory, it may block on a dead file system.
    pub fn with(body: impl FnOnce(&mut Sampler)) {
        let modules = Modules::read().unwrap_or_default();
        let python = Python::find(&modules).and_then(|(_, python)| python.ok());
        let with_states = |it: Python| it.threads().remove(&std::process::id()).map(|of| (it, of));
        body(&mut Sampler {
            python: python.and_then(with_states),
            unwinder: Unwinder::new(&modules),
            known: BTreeMap::new(),
        });
    }

    /// `None` if it woke meanwhile. While it runs, it has native frames only if it `may_signal`.
    pub fn glimpse(&mut self, may_signal: bool) -> Option<Arc<Glimpse>> {
        let task = Task::read(std::process::id())?;
        let mut start = task.sleep.map(|it| {
            let mut stack = vec![0; STACK_COPIED];
            let length = own_memory::read(it.sp, &mut stack);
            stack.truncate(length);
            let registers = Registers::of_sleeper(it.pc, it.sp, it.call.is_some());
            (registers, stack, it.sp)
        });
        let python = self.python.as_mut().and_then(|(python, states)| {
            let mut stacks = states.iter().map(|it| python.stack(it, || task.has_run()));
            stacks.find(|it| !it.frames.is_empty())
        });
        let python = python.unwrap_or_default();
        if start.is_some() && task.has_run() {
            return None;
        }
        if may_signal && task.state == State::Running && python.frames.is_empty() {
            start =
                interrupt::sample(task.id, task.blocked_signals, Deadline::after(TURN)).map(|it| {
                    (
                        Registers::all(it.pc, it.registers),
                        it.stack,
                        it.stack_start,
                    )
                });
        }
        let boundary = python.native_boundary.unwrap_or(u64::MAX);
        let native = start.map(|(registers, stack, address)| {
            (self.unwinder).unwind(registers, &Bytes::copy(stack, address), boundary)
        });
        let native = native.unwrap_or_default().frames;
        let addresses: Vec<_> = native.iter().rev().map(|it| it.0).collect();
        let waits_for_stage = match task.sleep.and_then(|it| it.call) {
            Some((libc::SYS_futex, [at, _])) => Activity::now().waits_for(at as usize).is_some(),
            _ => false,
        };
        if self.known.len() > GLIMPSES_KEPT {
            self.known.clear();
        }
        let frames = python.frames.iter().map(|it| Rc::as_ptr(it).addr());
        let key = (frames.collect(), addresses.clone(), waits_for_stage);
        let new = || Glimpse {
            python: python.frames.iter().map(|it| Frame::clone(it)).collect(),
            addresses,
            waits_for_stage,
        };
        Some(Arc::clone(
            self.known.entry(key).or_insert_with(|| new().into()),
        ))
    }
}

/// The frames at these addresses. Only the user's own modules have their files read, and what is not
/// had from those in time is left out. `None` if not even the exported names could be read.
pub fn name(addresses: BTreeSet<u64>, timeout: Duration) -> Option<Names> {
    let work = Work::new(Findings::default(), Deadline::after(timeout));
    let is_free = super::tasks::sleeper_in_loader().is_none();
    let has_run = is_free && work.run(move |work| look_up(work, &addresses));
    let mut findings = work.findings();
    let lacks_only_files = (findings.gaps.iter()).all(|it| matches!(it, Gap::Symbols(_)));
    (has_run && lacks_only_files).then(|| std::mem::take(&mut findings.names))
}

fn look_up(work: &Work, addresses: &BTreeSet<u64>) {
    let (modules, mut own) = (Modules::read().unwrap_or_default(), Vec::new());
    for module in modules.iter() {
        let is_its = |&it: &u64| {
            modules
                .at(it)
                .is_some_and(|at| at.start() == module.start())
        };
        let its: Vec<_> = addresses.iter().copied().filter(is_its).collect();
        if !its.is_empty() && work.may(&Step::Unwinding) {
            let names = native::from_exports(module, &its, true);
            work.findings().names.extend(names.clone());
            own.extend((!library::has_module(&module.path)).then_some((module, names)));
        }
    }
    for (module, mut names) in own {
        if work.may(&Step::File(module.path.clone()))
            && let Some(file) = native::with_symbols(module, &mut names, work.deadline)
        {
            work.findings().names.extend(names.clone());
            native::with_lines(module, &file, &mut names);
            work.findings().names.extend(names);
        }
    }
}
