//! Which keys are done, who runs the others, and who waits for whom.
//!
//! A thread looks for a cycle before it waits, under the one lock, so the waits never form one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::marker::PhantomData;
use std::sync::PoisonError;
#[cfg(not(loom))]
use std::thread::{ThreadId, current};

#[cfg(loom)]
use loom::thread::{ThreadId, current};

use crate::os::fork::Origin;
use crate::sync::{self, Condvar, Mutex, MutexGuard};
use crate::{Deadline, Error, Result, Status, text};

type Key = Vec<u8>;
pub(super) type Locked<'a> = MutexGuard<'a, Keys>;

pub(super) struct Table {
    keys: Mutex<Keys>,
    ended: Condvar,
}

pub(super) struct Keys {
    origin: Origin,
    done: BTreeSet<Key>,
    running: BTreeMap<Key, Run>,
    waiting: HashMap<ThreadId, Key>,
    runs_begun: u64,
}

#[derive(Clone, Copy)]
struct Run {
    thread: ThreadId,
    /// Orders the runs that one thread nests.
    serial: u64,
}

/// The right to initialise a key. Dropping it gives up, and lets the next caller try.
#[must_use = "dropping the claim gives the key up"]
pub struct Claim<'a> {
    table: &'a Table,
    key: Key,
    serial: u64,
    succeeded: bool,
    /// Cycles are traced by thread.
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            keys: Mutex::new(Keys {
                origin: Origin::current(),
                done: BTreeSet::new(),
                running: BTreeMap::new(),
                waiting: HashMap::new(),
                runs_begun: 0,
            }),
            ended: Condvar::new(),
        }
    }
}

impl Table {
    pub(super) fn lock(&self) -> Locked<'_> {
        let mut keys = sync::lock(&self.keys);
        if keys.origin.is_inherited() {
            keys.origin = Origin::current();
            keys.running.clear();
            keys.waiting.clear();
        }
        keys
    }

    pub(super) fn begin(&self, key: &[u8], deadline: Deadline) -> Result<Option<Claim<'_>>> {
        let thread = current().id();
        let mut keys = self.lock();
        while keys.running.contains_key(key) {
            keys.refuse_cycle(thread, key)?;
            if deadline.has_passed() {
                let message = format!("another thread is still initialising {}", quoted(key));
                return Err(Error::new(Status::Timeout, message));
            }
            keys.waiting.insert(thread, key.into());
            keys = self.wait(keys, deadline);
            keys.waiting.remove(&thread);
        }
        if keys.done.contains(key) {
            return Ok(None);
        }
        keys.runs_begun += 1;
        let serial = keys.runs_begun;
        keys.running.insert(key.into(), Run { thread, serial });
        Ok(Some(Claim {
            table: self,
            key: key.into(),
            serial,
            succeeded: false,
            _stays_on_its_thread: PhantomData,
        }))
    }

    pub(super) fn forget(&self, key: &[u8]) -> Result<()> {
        let mut keys = self.lock();
        if keys.running.contains_key(key) {
            return Err(Error::invalid(format!(
                "{} is being initialised; forget it once that has ended",
                quoted(key)
            )));
        }
        keys.done.remove(key);
        Ok(())
    }

    fn wait<'a>(&self, keys: Locked<'a>, deadline: Deadline) -> Locked<'a> {
        let Some(left) = deadline.remaining() else {
            let woken = self.ended.wait(keys);
            return woken.unwrap_or_else(PoisonError::into_inner);
        };
        let woken = self.ended.wait_timeout(keys, left);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Keys {
    /// Fails if the thread that runs `wanted` waits, through any others, for `caller`.
    fn refuse_cycle(&self, caller: ThreadId, wanted: &[u8]) -> Result<()> {
        let mut chain = Vec::new();
        let mut next = Some(wanted);
        while let Some(&run) = next.and_then(|key| self.running.get(key)) {
            chain.push(run);
            if run.thread == caller {
                let keys = chain.iter().flat_map(|&run| self.nested_from(run));
                let names: Vec<_> = keys.chain([wanted]).map(quoted).collect();
                let message = format!(
                    "initialisers wait for each other: {}; take one of these calls out of its initialiser",
                    names.join(" -> ")
                );
                return Err(Error::new(Status::Cycle, message));
            }
            next = self.waiting.get(&run.thread).map(Vec::as_slice);
        }
        Ok(())
    }

    /// The key of `outer`, then those that its thread has begun inside it.
    fn nested_from(&self, outer: Run) -> impl Iterator<Item = &[u8]> {
        let inside = (self.running.iter())
            .filter(|(_, run)| run.thread == outer.thread && run.serial >= outer.serial);
        let in_order: BTreeMap<_, _> = inside.map(|(key, run)| (run.serial, &key[..])).collect();
        in_order.into_values()
    }
}

impl Claim<'_> {
    /// Marks the key as done.
    pub fn complete(mut self) {
        self.succeeded = true;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut keys = self.table.lock();
        // In a forked child the key may have been begun afresh, and is then that run's to settle.
        if (keys.running.get(&self.key)).is_some_and(|run| run.serial != self.serial) {
            return;
        }
        keys.running.remove(&self.key);
        if self.succeeded {
            keys.done.insert(std::mem::take(&mut self.key));
        }
        if !keys.waiting.is_empty() {
            self.table.ended.notify_all();
        }
    }
}

fn quoted(key: &[u8]) -> String {
    let key = text::cut(String::from_utf8_lossy(key).into_owned(), 200);
    format!("\"{}\"", text::one_line(&key))
}

#[cfg(all(test, loom))]
mod models {
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use loom::thread;

    use super::*;

    /// The first run fails, the second succeeds, and every caller that is told so sees its work.
    #[test]
    fn loom_once_retry() {
        loom::model(|| {
            let shared = Arc::new((Table::default(), AtomicUsize::new(0)));
            let call = |(table, runs): &(Table, AtomicUsize)| {
                match table.begin(b"key", Deadline::Never).unwrap() {
                    Some(_given_up) if runs.fetch_add(1, Relaxed) == 0 => return,
                    Some(claim) => claim.complete(),
                    None => {}
                }
                assert_eq!(runs.load(Relaxed), 2);
            };
            let others = [shared.clone(), shared.clone()];
            let others = others.map(|shared| thread::spawn(move || call(&shared)));
            call(&shared);
            others.into_iter().for_each(|other| other.join().unwrap());
            assert_eq!(shared.1.load(Relaxed), 2);
        });
    }

    /// Two threads nest two keys in opposite orders. Loom fails the test if they deadlock.
    #[test]
    fn loom_once_cycle() {
        loom::model(|| {
            let nest = |table: &Table, outer: &[u8], inner: &[u8]| {
                let _held = table.begin(outer, Deadline::Never)?;
                table.begin(inner, Deadline::Never).map(drop)
            };
            let table = Arc::new(Table::default());
            let shared = table.clone();
            let other = thread::spawn(move || nest(&shared, b"a", b"b"));
            let results = [nest(&table, b"b", b"a"), other.join().unwrap()];
            let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
            assert!(errors.len() <= 1, "one error is enough to end a cycle");
            assert!(errors.iter().all(|error| error.status() == Status::Cycle));
        });
    }
}
