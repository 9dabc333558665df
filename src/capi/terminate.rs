//! The handler for C++'s `std::terminate`. It lives here so that any number of libraries share one,
//! and so that it outlasts each of them.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::boundary::call;
use super::pointers;
use super::status::unhang_status;
use crate::guard::Failure;
use crate::os::{cxx, loader, process};
use crate::{Error, Status, guard};

/// A `std::terminate_handler`.
pub type unhang_terminate_fn = Option<unsafe extern "C" fn()>;

/// `std::set_terminate`.
pub type unhang_set_terminate_fn =
    Option<unsafe extern "C" fn(handler: unhang_terminate_fn) -> unhang_terminate_fn>;

/// A copy of the C++ runtime. A library that links one statically has a handler of its own.
///
/// cbindgen:ignore
struct Runtime {
    /// The address of its `std::set_terminate`, or 0 while this entry is free.
    identity: AtomicUsize,
    /// The handler that ours replaced. It is atomic so that a forked child keeps it.
    earlier: AtomicUsize,
    /// The latest `report`, or 0.
    report: AtomicUsize,
}

/// A handler takes no argument, so each runtime needs another function.
///
/// cbindgen:ignore
static HANDLERS: [unsafe extern "C" fn(); 8] = [
    handler::<0>,
    handler::<1>,
    handler::<2>,
    handler::<3>,
    handler::<4>,
    handler::<5>,
    handler::<6>,
    handler::<7>,
];

/// cbindgen:ignore
static RUNTIMES: [Runtime; 8] = [const {
    Runtime {
        identity: AtomicUsize::new(0),
        earlier: AtomicUsize::new(0),
        report: AtomicUsize::new(0),
    }
}; 8];

thread_local!(static IS_TERMINATING: Cell<bool> = const { Cell::new(false) });

/// Makes `std::terminate` take the active guard's failure path. `unhang.hpp` calls it for each guard.
///
/// `report` runs first, on the terminating thread, to fail the guard with the current exception's
/// text. Its library stays loaded. A rank that only followed then exits with its status, and any
/// other goes on to the handler that the program had before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_catch_terminate(
    set_terminate: unhang_set_terminate_fn,
    report: unhang_terminate_fn,
) -> unhang_status {
    call(|| {
        let set_terminate = set_terminate.ok_or_else(|| pointers::null("set_terminate"))?;
        let report = report.ok_or_else(|| pointers::null("report"))?;
        let identity = set_terminate as usize;
        let claim = |it: &Runtime| it.identity.compare_exchange(0, identity, SeqCst, SeqCst);
        let index = (RUNTIMES.iter())
            .position(|runtime| claim(runtime).err().is_none_or(|owner| owner == identity))
            .ok_or(Error::fixed(
                Status::Exhausted,
                "the process has too many copies of the C++ runtime",
            ))?;
        let runtime = &RUNTIMES[index];
        if loader::keep_loaded(report as usize) {
            runtime.report.store(report as usize, SeqCst);
        }
        // SAFETY: the caller gave `std::set_terminate`, and the library is never unloaded.
        let earlier = unsafe { set_terminate(Some(HANDLERS[index])) }.map_or(0, |it| it as usize);
        if earlier != HANDLERS[index] as usize {
            runtime.earlier.store(earlier, SeqCst);
        }
        Ok(())
    })
}

/// As `unhang_catch_terminate`, for a program that has none of our headers, and perhaps no C++.
pub(super) fn catch_without_headers() {
    extern "C" fn report() {
        let Some(name) = cxx::exception_type() else {
            return drop(guard::fail("std::terminate was called"));
        };
        let _ = guard::raise(Failure {
            is_undescribed: true,
            ..name.as_str().into()
        });
        let _ = guard::fail(match cxx::exception_text() {
            Some(text) if !text.is_empty() && text != name => format!("{name}: {text}"),
            _ => name,
        });
    }
    if let Some(address) = cxx::set_terminate().filter(|&it| loader::keep_loaded(it)) {
        // SAFETY: it is `std::set_terminate`.
        unsafe {
            let set_terminate = std::mem::transmute::<usize, unhang_set_terminate_fn>(address);
            unhang_catch_terminate(set_terminate, Some(report));
        }
    }
}

extern "C" fn handler<const INDEX: usize>() {
    let runtime = &RUNTIMES[INDEX];
    if !IS_TERMINATING.replace(true) {
        call(|| {
            fail_the_guard(runtime);
            Ok(())
        });
        // SAFETY: it is 0, or a handler that `std::set_terminate` returned.
        unsafe {
            let earlier: unhang_terminate_fn = std::mem::transmute(runtime.earlier.load(SeqCst));
            earlier.inspect(|earlier| earlier());
        }
    }
    std::process::abort();
}

fn fail_the_guard(runtime: &Runtime) {
    // SAFETY: it is 0, or a function that the caller gave.
    let report: unhang_terminate_fn = unsafe { std::mem::transmute(runtime.report.load(SeqCst)) };
    match report.filter(|_| guard::is_active()) {
        // SAFETY: its library is kept loaded.
        Some(report) => unsafe { report() },
        None => drop(guard::fail("std::terminate was called")),
    }
    let Some(outcome) = guard::outcome() else {
        return;
    };
    process::flush_stdio();
    // A rank that only followed must not dump core, or look to its launcher like the cause.
    if !outcome.is_local {
        process::exit_now(outcome.exit_status);
    }
}
