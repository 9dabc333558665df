//! `exit` inside a guard: status 0 is success, and any other is failure. No thread that calls it
//! ends the process under a protected section.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use super::leaving;
use crate::guard::config::Failure;
use crate::guard::report::cause::EXIT_FAILED;
use crate::guard::runtime::{Runtime, TASK_PATIENCE, active};
use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::process;

/// `exit` gives each handler to one thread only, and a thread that finds none left ends the process.
/// So each thread that takes ours puts one back, and these cover the threads that come at once.
const SPARE_HANDLERS: usize = 64;

#[derive(Default)]
struct Exits {
    first_thread: Option<i64>,
    /// The threads that have been through the handler, each with the runtime that it found.
    done: Vec<(i64, Weak<Runtime>)>,
}

static EXITS: PerProcess<Monitor<Exits>> = PerProcess::new();

pub fn watch() {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.swap(true, SeqCst) {
        (0..SPARE_HANDLERS).for_each(|_| process::on_exit(at_exit));
    }
    // A failure must be known before a handler can hang. Success waits, as a handler may yet save.
    process::on_exit_first(|status| {
        if status != 0 {
            at_exit(status);
        }
    });
}

fn at_exit(status: i32) {
    let Some(runtime) = active::get() else { return };
    let (thread, found) = (process::thread_id(), Arc::downgrade(&runtime));
    let mut exits = EXITS.get().lock();
    if exits
        .done
        .iter()
        .any(|done| done.0 == thread && done.1.ptr_eq(&found))
    {
        return;
    }
    let is_first = *exits.first_thread.get_or_insert(thread) == thread;
    drop(exits);
    process::on_exit(at_exit);
    let due = leave(&runtime, status);
    EXITS.get().lock().done.push((thread, found));
    if !is_first {
        // Before glibc 2.41, two threads that run the handlers at once corrupt their list. The wait
        // has a limit, as a handler of the first may be joining this one.
        let patience = runtime.read().policy().limits().deadline;
        std::thread::sleep(patience.max(TASK_PATIENCE));
    }
    if due != status {
        process::change_exit_status(due);
    }
}

/// Gives the status to end with.
fn leave(runtime: &Arc<Runtime>, status: i32) -> i32 {
    let state = runtime.read();
    let (members, policy) = (state.members().to_vec(), state.policy());
    let (is_failing, has_own_error) = (policy.is_failing(), policy.has_own_error());
    drop(state);
    let was_open = members.iter().any(|member| !member.has_left());
    if status == 0 {
        for member in members.iter().rev().filter(|member| member.leave()) {
            let _ = leaving::finish(runtime, member);
        }
        // What remains is being left by another thread, or has called exit from its clean hook.
        leaving::leave_own_sections(runtime);
        leaving::wait_for_sections(runtime, 0);
        members
            .iter()
            .for_each(|member| _ = leaving::part_with(runtime, member));
    } else if !has_own_error && (was_open || !is_failing) {
        let message = format!("the program called exit({status})");
        let exit_status = u8::try_from(status).ok();
        leaving::raise(
            runtime,
            Failure {
                exit_status,
                is_printed: is_failing,
                ..message.into()
            },
        );
    }
    if !runtime.read().policy().is_failing() {
        return status;
    }
    leaving::unwind_all(runtime);
    runtime.withdraw_card();
    // 1 is what an uncaught error gives. A status that the program chose outside the guard stays.
    match status == EXIT_FAILED || (status == 0 && was_open) {
        true => runtime.read().policy().exit_status(),
        false => status,
    }
}
