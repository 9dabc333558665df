//! The guard's options, and the callbacks in them.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::context::{Callback, Context, notify, unhang_context_fn, unhang_hook_fn};
use super::function;
use super::guard_probe::{self, unhang_probe};
use super::pointers::{self, SizedStruct};
use super::rank::{self, unhang_rank_info};
use super::status::{UNHANG_OK, UNHANG_TIMEOUT, unhang_status};
use crate::guard::{Hook, HookKind, OnDeadline, Options, Rendezvous};
use crate::os::output;
use crate::{Error, Result};

/// When the deadline passes, end the process.
pub const UNHANG_ON_DEADLINE_EXIT: i32 = 1;
/// When the deadline passes, only say so.
pub const UNHANG_ON_DEADLINE_REPORT: i32 = 2;
/// A guard flag: `unhang_guard_connect` will set the lifeline up, so its lack is not reported.
pub const UNHANG_GUARD_CONNECT_LATER: u64 = 1;
/// A guard flag: `abort` ends every rank with status 1, so a rank that only followed gives 1 too.
pub const UNHANG_GUARD_ABORT_ENDS_JOB: u64 = 2;
/// A guard flag: a stall does not call `print_stacks`, as its report has every rank's stacks.
pub const UNHANG_GUARD_NO_STALL_STACKS: u64 = 4;
/// A guard flag: if the trainer has not noticed a failure within its grace, as in a collective that
/// never returns, `on_failure` runs on a library thread. `UNHANG_SAVE_WHEN_STUCK=1` sets it too. The
/// trainer may be anywhere meanwhile, and may hold any lock, and the hook must not use the engine.
pub const UNHANG_GUARD_SAVE_WHEN_STUCK: u64 = 8;
/// A hook's kind: as the option `clean`.
pub const UNHANG_HOOK_CLEAN: i64 = 1;
/// A hook's kind: as the option `abort`.
pub const UNHANG_HOOK_ABORT: i64 = 2;
/// A hook's kind: as the option `on_failure`.
pub const UNHANG_HOOK_ON_FAILURE: i64 = 3;
/// A hook's kind: it writes the engine's own diagnostics. After a failure it runs on a library thread,
/// even while the trainer is stuck, and holds every rank's exit for up to 10 s.
pub const UNHANG_HOOK_DUMP: i64 = 4;
/// A card is ASCII, and fits in this many bytes with its NUL.
pub const UNHANG_CARD_CAPACITY: usize = 1024;

/// cbindgen:ignore
const HOOK_LIMIT: usize = 1024;

/// cbindgen:ignore
const _: () = assert!(UNHANG_CARD_CAPACITY == crate::lifeline::CARD_CAPACITY);

/// Carries each rank's card to the others, through the engine's store or a collective.
///
/// A card holds a secret: keep it out of logs. One left by an earlier run does no harm.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_rendezvous {
    /// `sizeof(unhang_rendezvous)`.
    pub size: usize,
    /// Offers this rank's card, in place of any earlier one. It runs once, on the thread that passed
    /// this struct. The card is "" if there is no new lifeline, so that a collective still has every
    /// rank; a store should then keep what it has.
    pub publish:
        Option<unsafe extern "C" fn(card: *const c_char, context: *mut c_void) -> unhang_status>,
    /// Copies a rank's card, with its NUL, or returns `UNHANG_TIMEOUT` if it is not there yet. It
    /// runs on a library thread, one call at a time, and may run before `publish` returns.
    pub lookup: Option<
        unsafe extern "C" fn(
            rank: i32,
            card: *mut c_char,
            capacity: usize,
            context: *mut c_void,
        ) -> unhang_status,
    >,
    /// Passed to both.
    pub context: *mut c_void,
    /// Releases `context`, on any thread, once the lifeline is closed.
    pub release_context: unhang_context_fn,
}

/// One of several hooks of a kind. This struct never grows.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_hook {
    /// An `UNHANG_HOOK_` value.
    pub kind: i64,
    /// The function.
    pub run: unhang_hook_fn,
    /// Passed to it. It must last until the options' `release_context` runs.
    pub context: *mut c_void,
    /// A hook whose kind and identity an open guard has too is left to that guard. Zeros stand for
    /// the function and its context.
    pub identity: [u64; 2],
}

/// A guard's hooks and limits. A limit is in milliseconds, or `UNHANG_ZERO` or `UNHANG_FOREVER`.
/// What is left zero comes from the variable named, or else is the default.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_guard_options {
    /// `sizeof(unhang_guard_options)`.
    pub size: usize,
    /// Tears the process group down after success, on the thread that leaves the guard.
    pub clean: unhang_hook_fn,
    /// Tears it down after a failure, on that thread, once no rank holds the exit.
    pub abort: unhang_hook_fn,
    /// Runs first after a failure, on that thread, as a protected section.
    pub on_failure: unhang_hook_fn,
    /// Prints every thread's stack, on a library thread. If `exiting`, the process ends in 0.2 s
    /// by default.
    pub print_stacks: Option<unsafe extern "C" fn(exiting: i32, context: *mut c_void)>,
    /// Flushes output other than C's stdio, on a library thread, before the guard ends the process.
    pub flush: unhang_context_fn,
    /// Fills `probe`. It runs now and then on a library thread, and on the thread that leaves.
    pub probe: Option<unsafe extern "C" fn(probe: *mut unhang_probe, context: *mut c_void)>,
    /// Passed to each hook.
    pub context: *mut c_void,
    /// Releases `context`, on any thread, once the guard is freed and no deadline of its runs.
    pub release_context: unhang_context_fn,
    /// How long a rank has to notice another's failure: `UNHANG_GRACE`, 1 s.
    pub grace_ms: i64,
    /// How long it then has to unwind: `UNHANG_DEADLINE`, 10 s.
    pub deadline_ms: i64,
    /// How long a section holds the exit after a failure: `UNHANG_PROTECT`, 10 minutes.
    pub protect_ms: i64,
    /// How long no rank may advance before a report: `UNHANG_STALL_REPORT`, 5 minutes.
    pub stall_report_ms: i64,
    /// How long before that fails the job: `UNHANG_STALL_TIMEOUT`, never.
    pub stall_timeout_ms: i64,
    /// How long `clean` may take, once all have finished, before a report: `UNHANG_FINISH_REPORT`,
    /// 1 minute.
    pub finish_report_ms: i64,
    /// How long before that fails the job: `UNHANG_FINISH_TIMEOUT`, 10 minutes.
    pub finish_timeout_ms: i64,
    /// How long entering waits for the other ranks: `UNHANG_JOIN`, 3 s.
    pub join_ms: i64,
    /// How long a host may be silent before it is reported: `UNHANG_UNREACHABLE`, 60 s.
    pub unreachable_ms: i64,
    /// This process's rank, or NULL to detect it.
    pub rank: *const unhang_rank_info,
    /// Sets the lifeline up, or NULL.
    pub rendezvous: *const unhang_rendezvous,
    /// Signals that ask every rank to stop at one step: `UNHANG_STOP_SIGNALS`, none.
    pub stop_signals: *const i32,
    /// How many of them there are.
    pub stop_signal_count: usize,
    /// A shared directory that sets the lifeline up without `rendezvous`: `UNHANG_RENDEZVOUS`.
    pub rendezvous_directory: *const c_char,
    /// The lifeline's interfaces or addresses, with commas between: `UNHANG_INTERFACE`, all.
    pub network_interface: *const c_char,
    /// The lifeline's ports, such as "20000-20100": `UNHANG_PORTS`, any.
    pub ports: *const c_char,
    /// Where to write a failure's JSON report: `UNHANG_REPORT`, nowhere.
    pub report_path: *const c_char,
    /// `UNHANG_ON_DEADLINE_EXIT` or `UNHANG_ON_DEADLINE_REPORT`: `UNHANG_ON_DEADLINE`, exit.
    pub on_deadline: i32,
    /// Non-zero makes reporting the default, as suits a notebook.
    pub interactive: i32,
    /// `UNHANG_GUARD_` flags.
    pub flags: u64,
    /// More hooks, which run in this order after the one above of their kind. An error skips none of
    /// the rest. The first is the result, and the others are printed.
    pub hooks: *const unhang_hook,
    /// How many of them there are.
    pub hook_count: usize,
    /// What the ranks are numbered within, if that is not the whole job. Every report then names it.
    pub scope: *const c_char,
}

// SAFETY: `repr(C)`, `size` first, no padding, and valid when zeroed.
unsafe impl SizedStruct for unhang_rendezvous {}
// SAFETY: as above.
unsafe impl SizedStruct for unhang_guard_options {}

/// cbindgen:ignore
pub(super) struct Callbacks {
    publish: Callback<unsafe extern "C" fn(*const c_char, *mut c_void) -> unhang_status>,
    lookup: Callback<unsafe extern "C" fn(i32, *mut c_char, usize, *mut c_void) -> unhang_status>,
    pub(super) context: Arc<Context>,
}

impl Callbacks {
    pub(super) unsafe fn read(pointer: *const unhang_rendezvous) -> Result<Arc<Self>> {
        // SAFETY: the caller's struct.
        let given = unsafe { pointers::read_struct(pointer, "rendezvous") }?;
        let context = Context::offered(given.context, given.release_context);
        Ok(Arc::new(Self {
            publish: context
                .bind(given.publish)
                .ok_or_else(|| pointers::null("rendezvous->publish"))?,
            lookup: context
                .bind(given.lookup)
                .ok_or_else(|| pointers::null("rendezvous->lookup"))?,
            context,
        }))
    }
}

impl Rendezvous for Callbacks {
    fn publish(&self, card: &str) -> Result<()> {
        let card = CString::new(card).unwrap_or_default();
        // SAFETY: the caller gave this function for this context.
        (self.publish).try_call("publish", |publish, context| unsafe {
            publish(card.as_ptr(), context)
        })
    }

    fn lookup(&self, rank: u32) -> Result<Option<String>> {
        let mut card = [0u8; UNHANG_CARD_CAPACITY];
        let mut is_missing = false;
        self.lookup.try_call("lookup", |lookup, context| {
            // SAFETY: as above, and the capacity is the buffer's.
            let status =
                unsafe { lookup(rank as i32, card.as_mut_ptr().cast(), card.len(), context) };
            is_missing = status == UNHANG_TIMEOUT;
            if is_missing { UNHANG_OK } else { status }
        })?;
        Ok(CStr::from_bytes_until_nul(&card)
            .ok()
            .filter(|_| !is_missing)
            .map(|card| card.to_string_lossy().into_owned()))
    }
}

unsafe fn path(pointer: *const c_char) -> Option<PathBuf> {
    // SAFETY: a C string or NULL.
    (!pointer.is_null())
        .then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes()).into())
}

/// The options, and the contexts to take if the guard is made.
pub(super) unsafe fn read(
    pointer: *const unhang_guard_options,
) -> Result<(Options, Vec<Arc<Context>>)> {
    // SAFETY: the caller's struct.
    let given = unsafe { pointers::read_struct(pointer, "options") }?;
    let context = Context::offered(given.context, given.release_context);
    let mut options = observers(&given, &context);
    for (limit, milliseconds, name) in [
        (&mut options.grace, given.grace_ms, "grace_ms"),
        (&mut options.deadline, given.deadline_ms, "deadline_ms"),
        (&mut options.protect, given.protect_ms, "protect_ms"),
        (
            &mut options.stall_report,
            given.stall_report_ms,
            "stall_report_ms",
        ),
        (
            &mut options.stall_timeout,
            given.stall_timeout_ms,
            "stall_timeout_ms",
        ),
        (
            &mut options.finish_report,
            given.finish_report_ms,
            "finish_report_ms",
        ),
        (
            &mut options.finish_timeout,
            given.finish_timeout_ms,
            "finish_timeout_ms",
        ),
        (&mut options.join, given.join_ms, "join_ms"),
        (
            &mut options.unreachable,
            given.unreachable_ms,
            "unreachable_ms",
        ),
    ] {
        *limit = pointers::limit(milliseconds, name)?;
    }
    options.on_deadline = match given.on_deadline {
        0 => None,
        UNHANG_ON_DEADLINE_EXIT => Some(OnDeadline::Exit),
        UNHANG_ON_DEADLINE_REPORT => Some(OnDeadline::Report),
        other => {
            return Err(Error::invalid(format!(
                "on_deadline is {other}; pass UNHANG_ON_DEADLINE_EXIT, UNHANG_ON_DEADLINE_REPORT or 0"
            )));
        }
    };
    options.interactive = given.interactive != 0;
    pointers::flags(
        given.flags,
        UNHANG_GUARD_CONNECT_LATER
            | UNHANG_GUARD_ABORT_ENDS_JOB
            | UNHANG_GUARD_NO_STALL_STACKS
            | UNHANG_GUARD_SAVE_WHEN_STUCK,
        "flags",
    )?;
    options.connect_later = given.flags & UNHANG_GUARD_CONNECT_LATER != 0;
    options.no_stall_stacks = given.flags & UNHANG_GUARD_NO_STALL_STACKS != 0;
    options.save_when_stuck = given.flags & UNHANG_GUARD_SAVE_WHEN_STUCK != 0;
    options.abort_ends_job = given.flags & UNHANG_GUARD_ABORT_ENDS_JOB != 0;
    // SAFETY: each pointer is NULL, or as its field describes.
    let rendezvous = unsafe {
        let names = ["stop_signals", "stop_signal_count"];
        options.stop_signals =
            pointers::array(given.stop_signals, given.stop_signal_count, 64, names)?.to_vec();
        let named = [
            (UNHANG_HOOK_CLEAN, given.clean),
            (UNHANG_HOOK_ABORT, given.abort),
            (UNHANG_HOOK_ON_FAILURE, given.on_failure),
        ]
        .map(|(kind, run)| unhang_hook {
            kind,
            run,
            context: given.context,
            identity: [0; 2],
        });
        let more = pointers::array(
            given.hooks,
            given.hook_count,
            HOOK_LIMIT,
            ["hooks", "hook_count"],
        )?;
        for listed in named.iter().chain(more) {
            options.hooks.extend(listed_hook(listed, &context)?);
        }
        options.scope = pointers::text(given.scope);
        options.rank = rank::read(given.rank)?;
        options.rendezvous_directory = path(given.rendezvous_directory);
        options.report_path = path(given.report_path);
        options.network_interface = pointers::text(given.network_interface);
        options.ports = pointers::text(given.ports);
        (!given.rendezvous.is_null())
            .then(|| Callbacks::read(given.rendezvous))
            .transpose()?
    };
    let contexts = rendezvous
        .iter()
        .map(|callbacks| Arc::clone(&callbacks.context))
        .chain([context])
        .collect();
    options.rendezvous = rendezvous.map(|callbacks| callbacks as _);
    Ok((options, contexts))
}

fn listed_hook(listed: &unhang_hook, owner: &Arc<Context>) -> Result<Option<(HookKind, Hook)>> {
    let (kind, name) = match listed.kind {
        UNHANG_HOOK_CLEAN => (HookKind::Clean, "clean"),
        UNHANG_HOOK_ABORT => (HookKind::Abort, "abort"),
        UNHANG_HOOK_ON_FAILURE => (HookKind::OnFailure, "on_failure"),
        UNHANG_HOOK_DUMP => (HookKind::Dump, "dump"),
        other => {
            return Err(Error::invalid(format!(
                "a hook's kind is {other}; pass an UNHANG_HOOK_ value"
            )));
        }
    };
    let Some(callback) = Context::offered(listed.context, None).bind(listed.run) else {
        return Ok(None);
    };
    let by_address = [
        listed.run.map_or(0, |run| run as usize as u64),
        listed.context as u64,
    ];
    let owner = Arc::clone(owner);
    let mut hook = Hook::new(move || {
        let _kept_until_it_has_run = owner;
        // A script that ends well inside its guard must not fail for want of its teardown.
        if kind == HookKind::Clean && callback.has_gone() {
            output::warn(function::gone(name).message());
            return Ok(());
        }
        callback.run(name)
    });
    hook.identity = Some(if listed.identity == [0; 2] {
        by_address
    } else {
        listed.identity
    });
    Ok(Some((kind, hook)))
}

/// The callbacks that only look, and may run many times.
fn observers(given: &unhang_guard_options, context: &Arc<Context>) -> Options {
    Options {
        print_stacks: context.bind(given.print_stacks).map(|print| {
            Arc::new(move |exiting: bool| {
                // SAFETY: the caller gave this function for this context.
                print.call(|print, context| unsafe { print(exiting.into(), context) });
            }) as _
        }),
        flush: (context.bind(given.flush)).map(|flush| Arc::new(move || notify(Some(&flush))) as _),
        sampler: context.bind(given.probe).map(|probe| {
            Arc::new(move |wants_groups| {
                guard_probe::sample(wants_groups, |found| {
                    // SAFETY: as above.
                    probe.call(|probe, context| unsafe { probe(found, context) });
                })
            }) as _
        }),
        ..Options::default()
    }
}
