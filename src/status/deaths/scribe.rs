//! Takes down the last words of a thread that waits in the handler of a signal.
//!
//! Its owner's thread never blocks here: the reading is done on another, and is cut off in time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::diagnose::{innermost_places, phrases};
use crate::inspect::crash::{self, Crash};
use crate::inspect::{Frame, Stack};
use crate::lifeline::{LastWords, MappedFile, Place, Sender};
use crate::os::monitor::Monitor;
use crate::os::signals::fatal::{CRASHES, Floor, Hints, Phase};
use crate::os::signals::{Record, SIGABRT, Source};
use crate::os::{bare_thread, wakeup};
use crate::status::processes;
use crate::{Deadline, text};

/// With the rest, it fits into the first flight of a connection that has been idle.
const STACK_LIMIT: usize = 4000;
/// A handler that runs for longer is taken to have jumped out.
const LONGEST_HANDLER: Duration = Duration::from_secs(30);
/// A signal that is to come again does so at once, on all but the busiest of hosts.
const LONGEST_RETURN: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// PyTorch's threads that abort a rank whose collective does not end.
const WATCHDOG_THREADS: [&str; 2] = ["pt_nccl_watchd", "pt_nccl_heartb"];
const WATCHDOG_FUNCTIONS: [&str; 2] = ["watchdog", "heartbeatmonitor"];
const ENGINE_NAMESPACES: [&str; 2] = ["c10d::", "torch::comms::"];

#[derive(Clone, Default)]
struct Draft {
    words: LastWords,
    hints: Hints,
    is_done: bool,
}

struct Hearing {
    draft: Arc<Monitor<Draft>>,
    /// When to make do with the draft.
    due: Deadline,
    told: Option<LastWords>,
    phase: (Phase, Instant),
    is_closed: bool,
}

#[derive(Default)]
pub struct Scribe {
    /// The number of the last signal that has been seen.
    number: Option<u32>,
    hearing: Option<Hearing>,
}

impl Scribe {
    /// Calls `tell` with new words, or with none to withdraw them, before the thread may go on.
    /// Gives the words, once, when nothing can save the process.
    pub fn advance(&mut self, mut tell: impl FnMut(Option<&LastWords>)) -> Option<LastWords> {
        let floor = Floor::now();
        if floor.phase == Phase::Writing {
            return None;
        }
        let was = self.number.replace(floor.number);
        if floor.phase == Phase::Idle {
            // The handler may have sent words of its own since the last look.
            if self.hearing.take().is_some() || was.is_some_and(|it| it != floor.number) {
                tell(None);
            }
            return None;
        }
        if was != Some(floor.number) || self.hearing.is_none() {
            self.hearing = floor.record().map(|record| Hearing::begin(floor, record));
        }
        let hearing = self.hearing.as_mut()?;
        let draft = hearing.draft.lock().clone();
        if hearing.told.as_ref() != Some(&draft.words) {
            tell(Some(hearing.told.insert(draft.words.clone())));
        }
        if hearing.phase.0 != floor.phase {
            hearing.phase = (floor.phase, Instant::now());
        }
        let (is_ready, age) = (
            draft.is_done || hearing.due.has_passed(),
            hearing.phase.1.elapsed(),
        );
        let has_jumped_out = || floor.has_jumped_out(crash::stack_pointer(floor.thread));
        match floor.phase {
            Phase::Waiting if is_ready => floor.hand_on(draft.hints),
            Phase::InHandler if age > LONGEST_HANDLER || has_jumped_out() => floor.withdraw(),
            Phase::Returned if age > LONGEST_RETURN => floor.withdraw(),
            Phase::Final if is_ready && !std::mem::replace(&mut hearing.is_closed, true) => {
                return Some(draft.words);
            }
            _ => {}
        }
        None
    }

    /// When to call `advance` again, if nothing wakes the caller.
    pub fn wake_at(&self) -> Deadline {
        match &self.hearing {
            Some(hearing) if hearing.is_closed => Deadline::Never,
            Some(hearing) if !hearing.due.has_passed() => {
                hearing.due.min(Deadline::after(LOOK_EVERY))
            }
            Some(_) => Deadline::after(LOOK_EVERY),
            None => Deadline::Never,
        }
    }
}

impl Hearing {
    /// The last third of the time is for telling the job.
    fn begin(floor: Floor, record: Record) -> Self {
        let due = Deadline::after(floor.time_left() / 3 * 2);
        let is_crash = CRASHES.contains(&record.signal);
        let draft = Arc::new(Monitor::new(Draft {
            words: first_words(&record, is_crash),
            hints: Hints::default(),
            is_done: !is_crash,
        }));
        let shared = Arc::clone(&draft);
        let read = move || {
            crash::read(&record, due, |crash| {
                let mut draft = shared.lock().clone();
                draft.add(crash);
                *shared.lock() = draft;
                wakeup::wake();
            });
            shared.lock().is_done = true;
            wakeup::wake();
        };
        if is_crash && bare_thread::spawn(c"unhang-inspect", read).is_none() {
            draft.lock().is_done = true;
        }
        Self {
            draft,
            due,
            told: None,
            phase: (floor.phase, Instant::now()),
            is_closed: false,
        }
    }
}

fn first_words(record: &Record, is_crash: bool) -> LastWords {
    let (me, name) = (std::process::id(), &record.thread_name);
    LastWords {
        signal: record.signal,
        sender: match record.source.clone() {
            Source::Process { pid: 0, user, .. } => Some(Sender::Outside { user }),
            Source::Process { pid, user, name } => Some(Sender::Process {
                pid,
                user,
                name,
                is_launcher: processes::is_under(me, pid),
            }),
            Source::Kernel if !is_crash => Some(Sender::Kernel),
            Source::ThisProcess if !is_crash => Some(Sender::Itself),
            _ => None,
        },
        is_watchdog: record.signal == SIGABRT
            && WATCHDOG_THREADS.iter().any(|it| name.starts_with(it)),
        thread: (is_crash && record.thread != me).then(|| name.clone()),
        ..LastWords::default()
    }
}

fn is_watchdog(frame: &Frame) -> bool {
    let name = frame.function.to_ascii_lowercase();
    ENGINE_NAMESPACES.iter().any(|it| name.starts_with(it))
        && WATCHDOG_FUNCTIONS.iter().any(|it| name.contains(it))
}

fn place(frame: &Frame) -> Place {
    Place {
        function: frame.function.clone(),
        file: frame.file.clone(),
        line: frame.line,
        module: frame.module.clone(),
    }
}

impl Draft {
    fn add(&mut self, crash: &Crash) {
        let (words, frames) = (&mut self.words, &crash.frames);
        let is_abort = words.signal == SIGABRT;
        self.hints = Hints {
            may_defer: crash.is_handled_by_python,
            is_aborting: is_abort
                && frames
                    .iter()
                    .any(|it| it.is_library && it.function == "abort"),
        };
        words.is_watchdog |= is_abort && frames.iter().any(is_watchdog);
        (words.address, words.is_stack_overflow) = (crash.address, crash.is_stack_overflow);
        [words.python, words.native] = innermost_places(frames).map(|it| it.map(place));
        words.complaint = crash.complaint.clone();
        words.mapped_file = crash.mapping.clone().map(|it| MappedFile {
            path: it.path,
            offset: it.offset,
            size: it.size,
            full_mount: it.full_mount,
        });
        let stack = Stack {
            frames: frames.clone(),
            ..Stack::default()
        };
        let (mut lines, mut room) = (phrases(&stack, true), STACK_LIMIT);
        let fits = |line: &&String| {
            room.checked_sub(line.len() + 3)
                .map(|left| room = left)
                .is_some()
        };
        let kept = lines.iter().rev().take_while(fits).count();
        let lines = lines.drain(lines.len() - kept..);
        words.stack = lines
            .map(|it| format!("  {}\n", text::one_line(&it)))
            .collect();
    }
}
