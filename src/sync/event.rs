//! Waits for a condition that lives in atomics. No wake-up is lost, a notification costs one load
//! while nobody sleeps, and a sleeper uses no CPU.
//!
//! The rule for users: change the condition with `SeqCst` and then notify; read it with `SeqCst`.
//! A sleeper counts itself before its last look, so one of the two sees the other.

use std::mem::offset_of;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::hooks::Blocking;
use super::{AtomicUsize, Condvar, Mutex, MutexGuard, crowding, lock};
use crate::Deadline;
use crate::os::own_memory;

/// For this long a waiter keeps its core.
const SPIN: Duration = Duration::from_nanos(1500);
/// Until then it offers its core to others. Going to sleep and being woken costs about as much.
const YIELD: Duration = Duration::from_micros(40);
/// As [`YIELD`], where the threads outnumber the cores: a turn on one lasts longer there.
const YIELD_IN_A_CROWD: Duration = Duration::from_micros(200);
/// A peer that has made no progress for this long is not about to hand over.
const QUIET: Duration = Duration::from_micros(3);

#[derive(Default)]
pub struct Event {
    /// Sleepers that nobody has woken yet. It changes only under the lock.
    asleep: AtomicUsize,
    sleepers: Mutex<Sleepers>,
    wake: Condvar,
    /// Spin-loop hints between looks, beyond the usual few.
    patience: usize,
    is_in_a_crowd: bool,
    /// See [`Event::on_behalf_of`].
    owner: usize,
    /// Apart, as spinning threads write it and notifiers do not read it.
    spinning: CachePadded<Spinning>,
}

/// Hints and statistics. Nothing depends on their order, so loom need not know them.
#[derive(Default)]
struct Spinning {
    waiters: std::sync::atomic::AtomicUsize,
    nanoseconds: std::sync::atomic::AtomicU64,
}

#[derive(Default)]
struct Sleepers {
    /// Woken and not yet running. They need no second system call.
    woken: usize,
    present: u32,
    slept: Duration,
    counted_until: Option<Instant>,
}

impl Sleepers {
    fn count_time(&mut self) {
        let now = Instant::now();
        let before = self.counted_until.replace(now).unwrap_or(now);
        self.slept += (now - before) * self.present;
    }
}

impl Event {
    /// An event of a ring with so many slots. Each look at a ring takes a cache line from the thread
    /// that is working on it, and a larger ring can do with fewer looks.
    pub fn for_ring(slots: usize) -> Self {
        Self {
            patience: (slots / 16).min(48),
            ..Self::default()
        }
    }

    /// An event whose waiters share their cores with the threads that they wait for. They offer
    /// their core at once, as spinning on it would only hold those threads up.
    pub fn in_a_crowd() -> Self {
        Self {
            is_in_a_crowd: true,
            ..Self::default()
        }
    }

    /// An event whose sleepers are said to wait for the object at `owner`, which it is no part of.
    pub fn on_behalf_of(owner: usize) -> Self {
        Self {
            owner,
            ..Self::default()
        }
    }

    /// That owner, if `futex` is where an event's sleepers sleep. Otherwise any number.
    pub fn owner_behind(futex: usize) -> Option<usize> {
        let event = futex.checked_sub(offset_of!(Self, wake))?;
        let owner = own_memory::get::<u64>(event.checked_add(offset_of!(Self, owner))? as u64);
        owner.map(|it| it as usize)
    }

    #[inline]
    pub fn notify_one(&self) {
        if self.asleep.load(SeqCst) != 0 && self.mark_woken(1) {
            self.wake.notify_one();
        }
    }

    #[inline]
    pub fn notify_all(&self) {
        if self.asleep.load(SeqCst) != 0 && self.mark_woken(usize::MAX) {
            self.wake.notify_all();
        }
    }

    #[cold]
    fn mark_woken(&self, most: usize) -> bool {
        let mut sleepers = lock(&self.sleepers);
        let count = self.asleep.load(Relaxed).min(most);
        self.asleep.fetch_sub(count, Relaxed);
        sleepers.woken += count;
        count > 0
    }

    /// Whether a thread is in [`Event::wait`] or [`Event::spin`]. Only a hint.
    pub fn has_waiters(&self) -> bool {
        self.spinning.waiters.load(Relaxed) > 0
    }

    /// The time that threads have waited here, waits that still go on included.
    pub fn waited(&self) -> Duration {
        let mut sleepers = lock(&self.sleepers);
        sleepers.count_time();
        sleepers.slept + Duration::from_nanos(self.spinning.nanoseconds.load(Relaxed))
    }

    /// Spins briefly and then sleeps, until `ready` or the deadline. Returns whether it was ready.
    ///
    /// `contender` gives the progress of a thread that holds a lock which the caller needs next, such
    /// as Python's GIL, or `None`. The spin goes on while that thread advances: it is about to let
    /// go, and asking for the lock now would put the caller to sleep on it.
    pub fn wait(
        &self,
        deadline: Deadline,
        ready: impl Fn() -> bool,
        contender: impl Fn() -> Option<u64>,
    ) -> bool {
        if deadline == Deadline::Now {
            return ready();
        }
        self.as_waiter(|| self.spin_for(&ready, contender) || self.sleep(deadline, &ready))
    }

    /// The first half of [`Event::wait`], for a thread that has somewhere else to sleep.
    pub fn spin(&self, ready: impl Fn() -> bool, contender: impl Fn() -> Option<u64>) -> bool {
        self.as_waiter(|| self.spin_for(ready, contender))
    }

    /// As [`Event::wait`], but it offers its core only once. A waiter that went on offering it would
    /// look busy, and the kernel would leave two threads that work to share another core.
    pub fn give_way(&self, deadline: Deadline, ready: impl Fn() -> bool) -> bool {
        if deadline != Deadline::Now && !ready() {
            let start = Instant::now();
            crowding::offer_core();
            self.count_spin(start.elapsed());
        }
        self.sleep(deadline, ready)
    }

    fn count_spin(&self, spent: Duration) {
        let nanoseconds = spent.as_nanos() as u64;
        self.spinning.nanoseconds.fetch_add(nanoseconds, Relaxed);
    }

    fn as_waiter(&self, wait: impl FnOnce() -> bool) -> bool {
        let _blocking = Blocking::begin();
        self.spinning.waiters.fetch_add(1, Relaxed);
        let is_ready = wait();
        self.spinning.waiters.fetch_sub(1, Relaxed);
        is_ready
    }

    fn spin_for(&self, ready: impl Fn() -> bool, contender: impl Fn() -> Option<u64>) -> bool {
        if cfg!(loom) {
            return false;
        }
        let (spin, limit) = match self.is_in_a_crowd {
            true => (Duration::ZERO, YIELD_IN_A_CROWD),
            false => (SPIN, YIELD),
        };
        let start = Instant::now();
        let mut spent = Duration::ZERO;
        let mut last_advance = (None, spent);
        let is_ready = loop {
            if spent < spin {
                (0..8 + self.patience).for_each(|_| std::hint::spin_loop());
            } else if !crowding::offer_core() {
                break ready();
            }
            spent = start.elapsed();
            if ready() {
                let progress = contender();
                if progress != last_advance.0 {
                    last_advance = (progress, spent);
                }
                if progress.is_none() || spent > limit || spent - last_advance.1 > QUIET {
                    break true;
                }
            } else if spent > limit {
                break false;
            }
        };
        self.count_spin(spent);
        is_ready
    }

    /// Sleeps until `ready` or the deadline. Returns whether it was ready.
    ///
    /// `ready` runs under this event's lock, so it takes no lock that a notifier holds.
    pub fn sleep(&self, deadline: Deadline, ready: impl Fn() -> bool) -> bool {
        let is_ready = ready();
        if is_ready || deadline == Deadline::Now {
            return is_ready;
        }
        let _blocking = Blocking::begin();
        let mut sleepers = lock(&self.sleepers);
        sleepers.count_time();
        sleepers.present += 1;
        let is_ready = loop {
            self.asleep.fetch_add(1, SeqCst);
            let is_ready = ready();
            if is_ready || deadline.has_passed() {
                self.asleep.fetch_sub(1, Relaxed);
                break is_ready;
            }
            sleepers = self.block(sleepers, deadline);
            match sleepers.woken {
                0 => _ = self.asleep.fetch_sub(1, Relaxed),
                _ => sleepers.woken -= 1,
            }
        };
        sleepers.count_time();
        sleepers.present -= 1;
        is_ready
    }

    fn block<'a>(
        &self,
        sleepers: MutexGuard<'a, Sleepers>,
        deadline: Deadline,
    ) -> MutexGuard<'a, Sleepers> {
        match deadline.remaining() {
            None => (self.wake.wait(sleepers)).unwrap_or_else(PoisonError::into_inner),
            Some(left) => {
                let woken = self.wake.wait_timeout(sleepers, left);
                woken.unwrap_or_else(PoisonError::into_inner).0
            }
        }
    }
}
