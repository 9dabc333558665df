//! A death as a cause, in words and in JSON. It says what is known, and no more.

use serde_json::{Value, json};

use super::cause;
use crate::diagnose::file_name;
use crate::guard::config::Failure;
use crate::lifeline::{
    Cause, CauseKind, Death, LastWords, MappedFile, Memory, Obituary, Place, Position, Sender,
};
use crate::os::signals::{self, fatal::CRASHES};

/// A launcher ends the rest once a rank has died, and that death may be found this much later.
const LAUNCHER_POSTDATING_US: u64 = 400_000;

impl Death {
    pub(crate) fn words(&self) -> Option<&LastWords> {
        match self {
            Self::Signal(words) => Some(words),
            _ => None,
        }
    }

    pub(crate) fn is_launchers_doing(&self) -> bool {
        self.words().is_some_and(LastWords::is_from_launcher)
    }

    /// Whether it is how ranks end because of another's fault.
    pub(crate) fn is_a_victims(&self) -> bool {
        self.words()
            .is_some_and(|it| it.is_watchdog || it.is_from_launcher())
    }
}

impl LastWords {
    pub(crate) fn is_a_crash(&self) -> bool {
        CRASHES.contains(&self.signal)
    }

    fn is_from_launcher(&self) -> bool {
        !self.is_a_crash()
            && matches!(
                self.sender,
                Some(Sender::Process {
                    is_launcher: true,
                    ..
                })
            )
    }
}

/// The cause for the death of `rank`, as the rank at `here` finds it.
pub fn cause(here: &Position, time_us: u64, rank: u32, host: String, death: &Death) -> Cause {
    let message = sentence("it", death);
    let lost = cause::of_absent(here, time_us, CauseKind::Lost, rank, host, &message);
    let Some(words) = death.words() else {
        return lost;
    };
    let lost = Cause {
        step: words.step,
        collectives: words.collectives,
        traceback: words.stack.clone(),
        ..lost
    };
    if words.is_watchdog {
        return Cause {
            is_symptom: true,
            kind: CauseKind::Engine,
            reporter: rank,
            ..lost
        };
    }
    Cause {
        time_us: lost.time_us + u64::from(words.is_from_launcher()) * LAUNCHER_POSTDATING_US,
        ..lost
    }
}

/// Starts an error with the death of the worker that it stems from.
pub fn put_before(name: &str, death: &Death, failure: &mut Failure) {
    failure.message = format!("{}; then {}", sentence(name, death), failure.message);
    if let Some(words) = death.words().filter(|it| !it.stack.is_empty()) {
        failure.traceback = format!(
            "{}\nThe stack of {name}:\n{}",
            failure.traceback.trim_end(),
            words.stack
        );
    }
}

/// Such as "worker 2 crashed with SIGSEGV at data.py:17 in read".
pub fn sentence(who: &str, death: &Death) -> String {
    const SILENT: &str = "its process ended without a word";
    match death {
        Death::Signal(words) if words.is_watchdog => format!(
            "the engine's watchdog aborted {who}, as it does a rank that waits for others past a timeout"
        ),
        Death::Signal(words) if words.is_a_crash() => crash(who, words),
        Death::Signal(words) => {
            let signal = signals::name(words.signal);
            format!(
                "{who} was ended by {signal}{}",
                or_nothing(&words.sender, from)
            )
        }
        Death::OutOfMemory(memory) => format!(
            "{who} was killed by the kernel for lack of memory{}",
            or_nothing(&figures(memory), |it| format!(": {it}"))
        ),
        Death::NotForMemory => format!(
            "{SILENT}, and not by the kernel's OOM killer (killed from outside, _exit, or a crash that no handler saw)"
        ),
        Death::Silent(counts) => {
            let pressure = counts
                .as_ref()
                .and_then(|it| figures(it.pressure.as_ref()?));
            let pressure = or_nothing(&pressure, |it| format!("; memory was short: {it}"));
            format!("{SILENT} (killed, crashed, or _exit){pressure}")
        }
    }
}

fn or_nothing<T>(part: &Option<T>, words: impl Fn(&T) -> String) -> String {
    part.as_ref().map(words).unwrap_or_default()
}

fn crash(who: &str, words: &LastWords) -> String {
    let signal = signals::name(words.signal);
    let is_assert = words
        .complaint
        .as_ref()
        .is_some_and(|it| it.contains("Assertion `"));
    let what = match (&words.sender, words.address) {
        (Some(sender), _) => format!("was ended by {signal}{}", from(sender)),
        _ if is_assert => format!("failed an assert ({signal})"),
        _ if words.is_stack_overflow => format!("crashed with {signal} (stack overflow)"),
        (_, Some(address)) if words.mapped_file.is_none() => {
            format!("crashed with {signal} (address {address:#x})")
        }
        _ => format!("crashed with {signal}"),
    };
    let at = |place: &Place| match (&place.file, place.line, &place.module) {
        (Some(file), Some(line), _) => {
            format!(" at {}:{line} in {}", file_name(file), place.function)
        }
        (_, _, Some(module)) => format!(" in {} ({})", place.function, file_name(module)),
        _ => format!(" in {}", place.function),
    };
    let places = [&words.python, &words.native].into_iter().flatten();
    format!(
        "{who} {what}{}{}{}{}",
        places.map(at).collect::<Vec<_>>().join(","),
        or_nothing(&words.thread, |name| format!(", on thread {name:?}")),
        or_nothing(&words.complaint, |it| format!(": {it}")),
        or_nothing(&words.mapped_file, mapped),
    )
}

fn from(sender: &Sender) -> String {
    match sender {
        Sender::Kernel => " from the kernel, as when its terminal closes".into(),
        Sender::Itself => " from itself".into(),
        Sender::Outside { user } => format!(" from outside its container (user {user})"),
        Sender::Process {
            pid,
            user,
            name,
            is_launcher,
        } => {
            let role = if *is_launcher { "its launcher, " } else { "" };
            let name = if name.is_empty() {
                "a process that has ended"
            } else {
                name
            };
            format!(" from {role}{name} (pid {pid}, user {user})")
        }
    }
}

fn is_cut_short(file: &MappedFile) -> bool {
    file.size.is_some_and(|size| size <= file.offset)
}

fn mapped(file: &MappedFile) -> String {
    let MappedFile { path, offset, .. } = file;
    let why = match (file.size, &file.full_mount) {
        (Some(size), _) if is_cut_short(file) => {
            format!(", which has been cut short to {size} bytes")
        }
        (_, Some(mount)) => format!(", and {mount} is full"),
        _ => String::new(),
    };
    format!(": it used byte {offset} of the mapped file {path}{why}")
}

fn in_units(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib @ ..1024.0 => format!("{mib:.0} MiB"),
        mib => format!("{:.1} GiB", mib / 1024.0),
    }
}

fn figures(memory: &Memory) -> Option<String> {
    let limit = in_units(memory.limit?);
    let whole = match (&memory.cgroup, memory.used.map(in_units)) {
        (Some(cgroup), Some(used)) => {
            format!("cgroup {cgroup} used {used} of its limit of {limit}")
        }
        (Some(cgroup), None) => format!("cgroup {cgroup} has a limit of {limit}"),
        (None, Some(used)) => format!("the host used {used} of its {limit}"),
        (None, None) => format!("the host has {limit}"),
    };
    let own = |&bytes: &u64| format!(", and the rank held {} when last seen", in_units(bytes));
    Some(whole + &or_nothing(&memory.resident, own))
}

/// The report's `death`. Each field is always there, and is null where it is not known.
pub fn document(obituary: &Obituary) -> Value {
    let (words, none) = (obituary.death.words(), LastWords::default());
    let (reason, memory) = match &obituary.death {
        Death::Signal(words) if words.is_watchdog => ("watchdog", None),
        Death::Signal(words) if words.sender.is_none() && words.is_a_crash() => ("crash", None),
        Death::Signal(_) => ("signal", None),
        Death::OutOfMemory(memory) => ("out_of_memory", Some(memory)),
        Death::Silent(Some(counts)) => ("unknown", counts.pressure.as_ref()),
        Death::Silent(None) | Death::NotForMemory => ("unknown", None),
    };
    let killed = matches!(obituary.death, Death::OutOfMemory(_)).then(|| "SIGKILL".to_owned());
    let signal = words.map(|it| signals::name(it.signal)).or(killed);
    let words = words.unwrap_or(&none);
    let place = words.python.as_ref().or(words.native.as_ref());
    let sender = words.sender.as_ref().map(|sender| {
        let (pid, user, name, is_launcher) = match sender {
            Sender::Kernel => (None, None, "the kernel", false),
            Sender::Itself => (None, None, "itself", false),
            Sender::Outside { user } => (None, Some(user), "", false),
            Sender::Process {
                pid,
                user,
                name,
                is_launcher,
            } => (Some(pid), Some(user), &**name, *is_launcher),
        };
        json!({"pid": pid, "user": user, "name": name, "is_launcher": is_launcher})
    });
    json!({
        "reason": reason,
        "worker": obituary.worker,
        "signal": signal,
        "sender": sender,
        "file": place.and_then(|it| it.file.as_ref()),
        "line": place.and_then(|it| it.line),
        "function": place.map(|it| &it.function),
        "thread": words.thread,
        "address": words.address.map(|it| format!("{it:#x}")),
        "stack_overflow": words.is_stack_overflow,
        "mapped_file": words.mapped_file.as_ref().map(|it| {
            json!({"path": it.path, "cut_short": is_cut_short(it), "full_mount": it.full_mount})
        }),
        "memory": memory.map(|it| {
            json!({"cgroup": it.cgroup, "limit": it.limit, "used": it.used, "resident": it.resident})
        }),
    })
}
