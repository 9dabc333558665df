//! A caller's function, which is never called once its code has gone.
//!
//! One in a shared library keeps that library loaded. One that was made at run time in a Python
//! process, as those of ctypes and cffi are, is skipped once Python shuts down.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::last_error;
use super::status::unhang_status;
use crate::os::fork::PerProcess;
use crate::os::process::thread_id;
use crate::os::python::Python;
use crate::os::{at_exit, loader, output, thread_sanitizer};
use crate::registry::cancel_pool;
use crate::registry::current::{self, PoolId, Work};
use crate::sync::plain::lock;
use crate::{Error, Result, Status};

/// cbindgen:ignore
#[derive(Clone)]
pub(super) struct Function<F> {
    pointer: F,
    python: Option<Python>,
}

impl<F: Copy> Function<F> {
    /// `F` is a function pointer.
    pub(super) fn new(pointer: F) -> Self {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the sizes are equal, and any bits are a `usize`.
        let is_in_a_library = loader::keep_loaded(unsafe { std::mem::transmute_copy(&pointer) });
        Self {
            pointer,
            python: (!is_in_a_library).then(Python::running).flatten(),
        }
    }

    pub(super) fn has_gone(&self) -> bool {
        self.python.is_some_and(|python| !python.is_running())
    }

    /// Gives the function to `call`, unless it has gone.
    #[inline]
    pub(super) fn call<T>(&self, call: impl FnOnce(F) -> T) -> Option<T> {
        let _stay = thread_sanitizer::outside();
        match self.python {
            None => Some(call(self.pointer)),
            Some(python) if python.is_running() => visit(python, || call(self.pointer)),
            Some(_) => None,
        }
    }

    /// As `call`, for one that returns a status. Any but OK is a failure, and so is having gone.
    #[inline]
    pub(super) fn try_call(&self, name: &str, call: impl FnOnce(F) -> unhang_status) -> Result<()> {
        let mut has_run = true;
        last_error::from_callback(name, || {
            self.call(call).unwrap_or_else(|| {
                has_run = false;
                super::status::UNHANG_OK
            })
        })?;
        has_run.then_some(()).ok_or_else(|| gone(name))
    }
}

#[cold]
pub(super) fn gone(name: &str) -> Error {
    Error::failed(format!(
        "{name} cannot run, as Python has shut down; end guards and pools before the script ends"
    ))
}

/// A worker's stay in Python. The shutdown ends none, so the exit must not wait for its work.
///
/// cbindgen:ignore
#[derive(Clone)]
struct Visit {
    python: Python,
    work: Vec<Arc<dyn Work>>,
    pool: Option<PoolId>,
}

/// cbindgen:ignore
#[derive(Default)]
struct Visits {
    by_thread: HashMap<i64, Visit>,
    has_exit_handler: bool,
}

/// cbindgen:ignore
static VISITS: PerProcess<Mutex<Visits>> = PerProcess::new();

#[cold]
fn visit<T>(python: Python, body: impl FnOnce() -> T) -> Option<T> {
    let (work, pool) = (current::work(), current::worker().map(|(pool, _)| pool));
    if work.is_empty() && pool.is_none() {
        return python.enter(body);
    }
    let mut visits = lock(VISITS.get());
    // The handler that waits for workers has been added by now, and so runs after this one.
    visits.has_exit_handler = visits.has_exit_handler || at_exit::register(abandon_visits);
    let outer = (visits.by_thread).insert(thread_id(), Visit { python, work, pool });
    drop(visits);
    let result = python.enter(body);
    let _dropped_outside_the_lock = match outer {
        Some(outer) => lock(VISITS.get()).by_thread.insert(thread_id(), outer),
        None => lock(VISITS.get()).by_thread.remove(&thread_id()),
    };
    result
}

extern "C" fn abandon_visits() {
    let reason = Error::fixed(Status::Cancelled, "Python has shut down under a worker");
    let visits: Vec<_> = lock(VISITS.get()).by_thread.values().cloned().collect();
    for visit in visits.iter().filter(|visit| !visit.python.is_running()) {
        output::warn(&format!("{reason}; wait for it before the script ends"));
        visit.work.iter().for_each(|work| work.abandon());
        visit.pool.inspect(|&pool| cancel_pool(pool, &reason));
    }
}
