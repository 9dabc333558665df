//! Runs errands that may block (a write, a hook) in order, on a thread that lives only meanwhile.
//!
//! The guard's own thread never runs one, so a full pipe or a held GIL cannot delay a notice.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread::JoinHandle;

use crate::Deadline;
use crate::os::poll::Waker;
use crate::os::thread;
use crate::sync::clean_up;
use crate::sync::plain::{lock, wait_until};

type Errand = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    errands: VecDeque<Errand>,
    is_busy: bool,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    name: &'static str,
    queue: Mutex<Queue>,
    went_idle: Condvar,
    waker: Weak<Waker>,
}

#[derive(Clone)]
pub struct Lane(Arc<Shared>);

impl Lane {
    /// `waker` is woken whenever the lane goes idle.
    pub fn new(name: &'static str, waker: &Arc<Waker>) -> Self {
        Self(Arc::new(Shared {
            name,
            queue: Mutex::default(),
            went_idle: Condvar::new(),
            waker: Arc::downgrade(waker),
        }))
    }

    /// Says whether the errand is under way. If no thread can be had, it is dropped.
    pub fn push(&self, errand: impl FnOnce() + Send + 'static) -> bool {
        self.try_push(Box::new(errand)).is_ok()
    }

    /// For an errand that must not be lost, and that calls no user code.
    pub fn push_or_run(&self, errand: impl FnOnce() + Send + 'static) {
        if let Err(errand) = self.try_push(Box::new(errand)) {
            errand();
        }
    }

    fn try_push(&self, errand: Errand) -> Result<(), Errand> {
        let mut queue = lock(&self.0.queue);
        if !queue.is_busy {
            let lane = self.clone();
            let Ok(thread) = thread::spawn(self.0.name, thread::USER_STACK, move || lane.run())
            else {
                return Err(errand);
            };
            queue.thread = Some(thread);
            queue.is_busy = true;
        }
        queue.errands.push_back(errand);
        Ok(())
    }

    fn run(&self) {
        loop {
            let mut queue = lock(&self.0.queue);
            let Some(errand) = queue.errands.pop_front() else {
                self.0.waker.upgrade().inspect(|waker| waker.wake());
                queue.is_busy = false;
                self.0.went_idle.notify_all();
                return;
            };
            drop(queue);
            clean_up(errand);
        }
    }

    pub fn is_idle(&self) -> bool {
        !lock(&self.0.queue).is_busy
    }

    /// Waits for the errands, and then for their thread to be gone.
    pub fn drain(&self, deadline: Deadline) {
        let mut queue = wait_until(&self.0.went_idle, lock(&self.0.queue), deadline, |queue| {
            !queue.is_busy
        });
        let thread = if queue.is_busy {
            None
        } else {
            queue.thread.take()
        };
        drop(queue);
        let _ = thread.map(JoinHandle::join);
    }
}
