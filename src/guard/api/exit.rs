//! `exit` inside a guard: status 0 is success, and any other is failure. No thread that calls it
//! ends the process under a protected section.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use super::leaving::{self, BRIEFLY};
use crate::guard::config::Failure;
use crate::guard::report::cause::EXIT_FAILED;
use crate::guard::runtime::{Runtime, active};
use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::process;

/// `exit` gives each handler to one thread only, and a thread that finds none left ends the process.
/// So each thread that takes ours puts one back, and these cover the threads that come at once.
const SPARE_HANDLERS: usize = 64;

/// A thread in `exit`, and the runtime that it found.
type Caller = (i64, Weak<Runtime>);

/// The threads that have been through the handler, and are free to go on.
static RELEASED: PerProcess<Monitor<Vec<Caller>>> = PerProcess::new();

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
    let caller = (process::thread_id(), Arc::downgrade(&runtime));
    let is_caller = |(thread, seen): &Caller| *thread == caller.0 && seen.ptr_eq(&caller.1);
    if RELEASED.get().lock().iter().any(is_caller) {
        return;
    }
    process::on_exit(at_exit);
    let due = leave(&runtime, status);
    RELEASED.get().lock().push(caller);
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
    runtime.withdraw_card(BRIEFLY);
    // 1 is what an uncaught error gives. A status that the program chose outside the guard stays.
    match status == EXIT_FAILED || (status == 0 && was_open) {
        true => runtime.read().policy().exit_status(),
        false => status,
    }
}
