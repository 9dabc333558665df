//! One guard among those that are nested in a process, with its hooks. Each hook runs at most once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use crate::guard::config::{Hook, HookKind, Options, Sample, Settings};
use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::process;
use crate::{Error, Result, Status};

pub type PrintStacks = Arc<dyn Fn(bool) + Send + Sync>;
pub type Flush = Arc<dyn Fn() + Send + Sync>;
pub type Sampler = Arc<dyn Fn(bool) -> Sample + Send + Sync>;

/// Disabled guards too, which have no runtime.
static ALL: PerProcess<Monitor<Vec<Weak<Member>>>> = PerProcess::new();

/// Dropping it may run the user's release function, so that never happens under a lock.
pub struct Member {
    hooks: Monitor<Vec<(HookKind, Hook)>>,
    pub(super) print_stacks: Option<PrintStacks>,
    pub(super) print_stacks_in_stalls: Option<PrintStacks>,
    pub(super) flush: Option<Flush>,
    pub(super) sampler: Option<Sampler>,
    settings: Option<Settings>,
    first_section: u64,
    /// The thread that has left it, or 0.
    leaver: AtomicI64,
}

impl Member {
    /// A hook that an open guard has too is left to that one. A disabled guard has no settings.
    pub fn new(options: Options, settings: Option<Settings>, first_section: u64) -> Arc<Self> {
        let named = [
            (HookKind::Clean, options.clean),
            (HookKind::Abort, options.abort),
            (HookKind::OnFailure, options.on_failure),
        ];
        let named = named
            .into_iter()
            .filter_map(|(kind, hook)| Some((kind, hook?)));
        let others: Vec<_> = ALL.get().lock().iter().filter_map(Weak::upgrade).collect();
        let is_left_to = |outer: &Arc<Self>, kind, hook: &Hook| {
            let is_same = |(other_kind, other): &(HookKind, Hook)| {
                (*other_kind, other.identity) == (kind, hook.identity)
            };
            hook.identity.is_some() && !outer.has_left() && outer.hooks.lock().iter().any(is_same)
        };
        let hooks = named.chain(options.hooks);
        let hooks =
            hooks.filter(|(kind, hook)| !others.iter().any(|outer| is_left_to(outer, *kind, hook)));
        let from_probe = options.probe.map(|probe| {
            Arc::new(move |_| Sample {
                probe: probe(),
                ..Sample::default()
            }) as _
        });
        let member = Arc::new(Self {
            hooks: Monitor::new(hooks.collect()),
            print_stacks_in_stalls: (options.print_stacks.clone())
                .filter(|_| !options.no_stall_stacks),
            print_stacks: options.print_stacks,
            flush: options.flush,
            sampler: options.sampler.or(from_probe),
            settings,
            first_section,
            leaver: AtomicI64::new(0),
        });
        let mut all = ALL.get().lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&member));
        member
    }

    pub fn settings(&self) -> Option<&Settings> {
        self.settings.as_ref()
    }

    /// The sections that were opened since it was entered have this id, or a higher one.
    pub fn first_section(&self) -> u64 {
        self.first_section
    }

    pub fn has(&self, kind: HookKind) -> bool {
        self.hooks.lock().iter().any(|(other, _)| *other == kind)
    }

    /// Whether it has an `on_failure` that another thread may run.
    pub fn has_stuck_save(&self) -> bool {
        self.settings().is_some_and(|it| it.limits.save_when_stuck) && self.has(HookKind::OnFailure)
    }

    pub fn take(&self, kind: HookKind) -> Vec<Hook> {
        let mut hooks = self.hooks.lock();
        hooks
            .extract_if(.., |(other, _)| *other == kind)
            .map(|(_, hook)| hook)
            .collect()
    }

    /// Runs the hooks of this kind, and gives the first error. An error skips none of the rest, so
    /// each goes to `report` at once, with whether it is the first: the next hook may hang.
    pub fn run(&self, kind: HookKind, report: impl Fn(&Error, bool)) -> Result<()> {
        let error_of = |hook: Hook| match catch_unwind(AssertUnwindSafe(hook.run)) {
            Ok(result) => result.err(),
            Err(panic) => Some(Error::from_panic(Status::Failed, &*panic)),
        };
        let mut first = None;
        for hook in self.take(kind) {
            if !(hook.needs_success && first.is_some())
                && let Some(error) = error_of(hook)
            {
                report(&error, first.is_none());
                first.get_or_insert(error);
            }
        }
        first.map_or(Ok(()), Err)
    }

    /// Runs `clean` as a `finally` would, for a disabled guard that has failed.
    pub fn clean_after_failure(&self) {
        let mut hooks = self.take(HookKind::Clean);
        hooks.retain(|hook| !hook.needs_success);
        let left = hooks.into_iter().map(|hook| (HookKind::Clean, hook));
        self.hooks.lock().extend(left);
        let _ = self.run(HookKind::Clean, |_, _| {});
    }

    #[inline]
    pub fn has_left(&self) -> bool {
        self.leaver.load(SeqCst) != 0
    }

    pub fn was_left_by_this_thread(&self) -> bool {
        self.leaver.load(SeqCst) == process::thread_id()
    }

    /// True for the first caller only.
    pub fn leave(&self) -> bool {
        self.leaver
            .compare_exchange(0, process::thread_id(), SeqCst, SeqCst)
            .is_ok()
    }
}
