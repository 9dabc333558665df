//! Runs tasks that may block (a write, a hook) in order, on a thread that lives only meanwhile.
//!
//! So a full pipe or a held GIL cannot delay a notice. The guard's thread is woken when it is idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::Deadline;
use crate::os::monitor::Monitor;
use crate::os::{thread, wakeup};
use crate::sync::clean_up;

#[derive(Default)]
struct Backlog {
    tasks: VecDeque<Box<dyn FnOnce() + Send>>,
    is_running: bool,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone)]
pub struct Executor {
    name: &'static str,
    backlog: Arc<Monitor<Backlog>>,
}

impl Executor {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            backlog: Arc::default(),
        }
    }

    /// If no thread can be had, the task is dropped.
    pub fn push(&self, task: impl FnOnce() + Send + 'static) {
        let mut backlog = self.backlog.lock();
        if self.start(&mut backlog) {
            backlog.tasks.push_back(Box::new(task));
        }
    }

    /// For a task that must not be lost. If no thread can be had, it waits for `run_stranded`.
    pub fn push_essential(&self, task: impl FnOnce() + Send + 'static) {
        let mut backlog = self.backlog.lock();
        self.start(&mut backlog);
        backlog.tasks.push_back(Box::new(task));
    }

    /// Runs on this thread what no other could be had for. Call it with no lock held.
    pub fn run_stranded(&self) {
        let mut backlog = self.backlog.lock();
        if !backlog.tasks.is_empty() && !std::mem::replace(&mut backlog.is_running, true) {
            drop(backlog);
            self.run();
        }
    }

    fn start(&self, backlog: &mut Backlog) -> bool {
        if !backlog.is_running {
            let executor = self.clone();
            backlog.thread =
                thread::spawn(self.name, thread::USER_STACK, move || executor.run()).ok();
            backlog.is_running = backlog.thread.is_some();
        }
        backlog.is_running
    }

    fn run(&self) {
        loop {
            let mut backlog = self.backlog.lock();
            let Some(task) = backlog.tasks.pop_front() else {
                backlog.is_running = false;
                self.backlog.notify();
                return wakeup::wake();
            };
            drop(backlog);
            clean_up(task);
        }
    }

    pub fn is_idle(&self) -> bool {
        let backlog = self.backlog.lock();
        !backlog.is_running && backlog.tasks.is_empty()
    }

    /// Whether a task has yet to start.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.lock().tasks.is_empty()
    }

    /// Waits for the tasks, and then for their thread to be gone.
    pub fn drain(&self, deadline: Deadline) {
        let mut backlog = self.backlog.wait(deadline, |backlog| !backlog.is_running);
        let is_done = !backlog.is_running;
        let thread = backlog.thread.take_if(|_| is_done);
        drop(backlog);
        let _ = thread.map(JoinHandle::join);
    }
}
