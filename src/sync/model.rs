//! What loom lacks: a channel like crossbeam's, and atomics that honour `SeqCst`, which loom
//! treats as `AcqRel` everywhere but in a fence.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam_channel::{TryRecvError, TrySendError};
use loom::sync::Mutex;
use loom::sync::atomic::fence;

/// Runs `body` in every order of its threads that has up to three preemptions, or as many as
/// `LOOM_MAX_PREEMPTIONS` says.
#[cfg(test)]
pub fn check_orders(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(body);
}

fn fenced<T>(order: Ordering, access: impl FnOnce() -> T) -> T {
    let fence = || (order == Ordering::SeqCst).then(|| fence(order));
    fence();
    let value = access();
    fence();
    value
}

macro_rules! atomic {
    ($name:ident, $value:ty, $($change:ident),*) => {
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        #[allow(dead_code)]
        impl $name {
            pub fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }
            pub fn load(&self, order: Ordering) -> $value {
                fenced(order, || self.0.load(order))
            }
            pub fn store(&self, value: $value, order: Ordering) {
                fenced(order, || self.0.swap(value, order));
            }
            pub fn fetch_update(
                &self,
                order: Ordering,
                on_failure: Ordering,
                change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                fenced(order, || self.0.fetch_update(order, on_failure, change))
            }
            $(pub fn $change(&self, value: $value, order: Ordering) -> $value {
                fenced(order, || self.0.$change(value, order))
            })*
        }
    };
}

atomic!(AtomicBool, bool, swap);
atomic!(AtomicU64, u64, fetch_add, fetch_sub, fetch_or, fetch_and);
atomic!(AtomicUsize, usize, fetch_add, fetch_sub, fetch_or);

/// Either end of a channel whose every operation is one sequentially consistent step.
pub struct End<T>(Arc<Mutex<VecDeque<T>>>, usize);

pub type Sender<T> = End<T>;
pub type Receiver<T> = End<T>;

pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let items = Arc::new(Mutex::new(VecDeque::new()));
    (End(items.clone(), capacity), End(items, capacity))
}

pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    bounded(usize::MAX)
}

impl<T> End<T> {
    fn step<R>(&self, step: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        fenced(Ordering::SeqCst, || step(&mut self.0.lock().unwrap()))
    }

    pub fn try_send(&self, item: T) -> Result<(), TrySendError<T>> {
        self.step(|items| {
            if items.len() == self.1 {
                return Err(TrySendError::Full(item));
            }
            items.push_back(item);
            Ok(())
        })
    }

    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        self.step(VecDeque::pop_front).ok_or(TryRecvError::Empty)
    }

    pub fn len(&self) -> usize {
        self.step(|items| items.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_full(&self) -> bool {
        self.len() == self.1
    }
}
