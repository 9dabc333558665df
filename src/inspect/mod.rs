//! Observes this process: its threads, and where each of them is.
//!
//! Looking changes nothing. It takes neither the GIL nor the loader's lock, follows no pointer but
//! through the kernel, and sends no signal unless asked to. It imports `os`, `file` and `registry`, and
//! knows nothing of the guard, the lifeline or how stacks are shown.

mod bounds;
pub(crate) mod crash;
mod elf;
mod findings;
mod helper;
mod library;
mod native;
mod observer;
mod options;
mod python;
mod sampler;
mod snapshot;
mod stages;
mod tasks;

pub(crate) use library::is_plumbing;
pub use options::{Native, Options};
pub use sampler::{Glimpse, Sampler, name};
pub use snapshot::{Cut, Frame, Gap, Language, Snapshot, Stack, Stage, State, SystemCall, Thread};
pub(crate) use tasks::sleeper_in_loader;

use crate::Deadline;
use crate::os::{own_memory, process};
use findings::{Findings, Seen};
use helper::Work;
use tasks::Task;

/// What this process is doing now. It never fails: what cannot be had is in [`Snapshot::gaps`].
pub fn snapshot(options: &Options) -> Snapshot {
    let (deadline, caller) = (
        Deadline::after(options.timeout),
        process::thread_id() as u32,
    );
    let (tasks, failure) = tasks::all().map_or_else(|why| (vec![], Some(why)), |it| (it, None));
    let in_loader = sleeper_in_loader();
    let mut threads: Vec<_> = tasks
        .into_iter()
        .map(|it| first_sight(it, caller))
        .collect();
    threads.sort_by_key(|it| (!it.thread.is_main, it.task.state == State::Sleeping));
    let findings = Findings {
        threads,
        gaps: Vec::from_iter(failure.map(|why| Gap::Threads(format!("/proc/self/task: {why}")))),
        ..Findings::default()
    };
    let work = Work::new(findings, deadline);
    let mut options = options.clone();
    let give_up_native = |options: &mut Options, why: String| {
        if std::mem::replace(&mut options.native, Native::None) != Native::None {
            work.lacks(Gap::NativeFrames(why));
        }
    };
    if !own_memory::is_readable() {
        let why = "the system refuses process_vm_readv";
        work.lacks(Gap::PythonFrames(why.to_owned()));
        give_up_native(&mut options, why.to_owned());
    }
    if let Some(why) = tasks::refusal(caller) {
        give_up_native(&mut options, format!("/proc/self/task/*/syscall: {why}"));
    }
    let frame = (&raw const caller).addr() as u64;
    let own = options.clone();
    if in_loader.is_some() || !work.run(move |work| observer::observe(work, &own, frame)) {
        // With no helper to leave behind, only what is surely in memory is read.
        let why = in_loader.map(|id| format!("thread {id} sleeps in the dynamic loader"));
        give_up_native(
            &mut options,
            why.unwrap_or("no thread can be started".into()),
        );
        observer::observe(&work, &options, frame);
    }
    let mut findings = work.findings();
    stages::describe(&mut findings.threads);
    findings.to_snapshot(options.max_threads, options.max_frames)
}

fn first_sight(task: Task, caller: u32) -> Seen {
    let thread = Thread {
        id: task.id,
        name: task.name.clone(),
        is_main: task.id == std::process::id(),
        is_caller: task.id == caller,
        ..Thread::default()
    };
    let calls = Vec::new();
    Seen {
        task,
        thread,
        calls,
    }
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(bytes: &[u8]) {
    tasks::Sleep::parse(&String::from_utf8_lossy(bytes));
    elf::modules::parse(bytes);
}
