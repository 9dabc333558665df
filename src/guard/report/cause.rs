//! Makes causes, tells a symptom from a real one, and puts them into words.

use crate::guard::config::Failure;
use crate::lifeline::{Cause, CauseKind, Position};
use crate::text;

/// The status of the rank that failed.
pub const EXIT_FAILED: i32 = 1;
/// The status of a rank that followed it.
pub const EXIT_FOLLOWED: i32 = 75;
/// The status of every rank after a stall, a deadlock, or a `clean` that never returned.
pub const EXIT_STALLED: i32 = 124;

const MESSAGE_LIMIT: usize = 4000;
const TRACEBACK_LIMIT: usize = 16 * 1024;
const SUMMARY_LIMIT: usize = 1200;

/// A process dies a moment before that is proved, and errors in that moment are its effects.
const LOSS_BACKDATING_US: u64 = 100_000;

const UNDESCRIBED: &str = " (its message could not be read in time)";
const ENGINE_SAID: &str = ". The engine said: ";

const ENGINES: [&str; 6] = [
    "gloo",
    "nccl",
    "c10d",
    "tcpstore",
    "distnetworkerror",
    "distbackenderror",
];
const BROKEN_CONNECTION: [&str; 5] = [
    "connection closed",
    "connection reset",
    "broken pipe",
    "remote process exited",
    "socket closed",
];
const ENGINE_GAVE_UP: [&str; 5] = [
    "timed out",
    "timeout",
    "aborted",
    "read error",
    "connection refused",
];

/// A cause that `reporter` found, and that lies with itself.
pub fn at(reporter: &Position, time_us: u64, kind: CauseKind, message: &str) -> Cause {
    Cause {
        is_symptom: false,
        time_us,
        rank: reporter.rank,
        reporter: reporter.rank,
        kind,
        host: reporter.host.clone(),
        step: Some(reporter.step),
        collectives: reporter.collectives,
        message: text::cut(message.trim().to_owned(), MESSAGE_LIMIT),
        traceback: String::new(),
    }
}

fn mentions(message: &str, phrases: &[&str]) -> bool {
    let message = text::prefix(message, MESSAGE_LIMIT).to_lowercase();
    phrases.iter().any(|phrase| message.contains(phrase))
}

pub fn is_from_engine(failure: &Failure) -> bool {
    let says = |phrases| mentions(&failure.message, phrases);
    failure.is_from_engine
        || (says(&ENGINES) && (says(&BROKEN_CONNECTION) || says(&ENGINE_GAVE_UP)))
}

pub fn of_failure(here: &Position, time_us: u64, failure: &Failure) -> Cause {
    let Failure {
        message, traceback, ..
    } = failure;
    if failure.is_undescribed {
        // As a symptom it gives way to the description.
        let message = format!("{}{UNDESCRIBED}", text::prefix(message, SUMMARY_LIMIT));
        return Cause {
            is_symptom: true,
            ..at(here, time_us, CauseKind::Error, &message)
        };
    }
    let is_engine = is_from_engine(failure);
    let kind = if is_engine {
        CauseKind::Engine
    } else {
        CauseKind::Error
    };
    let end_starts = text::prefix(traceback, traceback.len().saturating_sub(TRACEBACK_LIMIT)).len();
    Cause {
        is_symptom: is_engine || mentions(message, &BROKEN_CONNECTION),
        traceback: traceback[end_starts..].to_owned(),
        ..at(here, time_us, kind, message)
    }
}

pub fn of_absent(
    here: &Position,
    time_us: u64,
    kind: CauseKind,
    rank: u32,
    host: String,
    message: &str,
) -> Cause {
    let time_us = time_us.saturating_sub(LOSS_BACKDATING_US);
    Cause {
        rank,
        host,
        step: None,
        collectives: None,
        ..at(here, time_us, kind, message)
    }
}

/// "step 5", or "step 5, 17 collectives". A trainer that never calls `step` has only the latter.
pub fn counts(step: u64, collectives: Option<u64>) -> String {
    match collectives {
        Some(collectives) if step == 0 => format!("{collectives} collectives"),
        Some(collectives) => format!("step {step}, {collectives} collectives"),
        None => format!("step {step}"),
    }
}

/// `waiting` as the effect of a rank that finished early.
pub fn as_uneven(waiting: Cause, finished: &Position) -> Cause {
    let message = format!(
        "uneven input: rank {} on {} finished ({}) while rank {} ({}) waited for its next collective; give every rank the same number of batches{}{}",
        finished.rank,
        finished.host,
        counts(finished.step, finished.collectives),
        waiting.rank,
        counts(waiting.step.unwrap_or(0), waiting.collectives),
        if waiting.message.is_empty() {
            ""
        } else {
            ENGINE_SAID
        },
        waiting.message,
    );
    let Position {
        rank,
        step,
        collectives,
        ..
    } = *finished;
    Cause {
        kind: CauseKind::Uneven,
        rank,
        host: finished.host.clone(),
        step: Some(step),
        collectives,
        message,
        ..waiting
    }
}

impl Cause {
    /// The one line that every rank prints.
    pub fn summary(&self) -> String {
        let Self {
            rank,
            host,
            message,
            ..
        } = self;
        let step = match (self.step, self.collectives) {
            // A script under `unhang run` counts no steps, and "step 0" would mislead.
            (Some(0), Some(collectives)) => format!(" after {collectives} collectives"),
            (Some(step), _) => format!(" at step {step}"),
            (None, _) => String::new(),
        };
        let summary = match self.kind {
            CauseKind::Error | CauseKind::Engine | CauseKind::Teardown => {
                format!("rank {rank} on {host} failed{step}: {message}")
            }
            CauseKind::Lost => format!("rank {rank} on {host} was lost: {message}"),
            CauseKind::Unreachable => format!("rank {rank} on {host} is unreachable: {message}"),
            CauseKind::Stall | CauseKind::Uneven | CauseKind::Orphaned => message.clone(),
            CauseKind::Mismatch => format!("mismatch: {message}"),
            CauseKind::Deadlock => format!("deadlock: {message}"),
        };
        text::one_line(&text::cut(summary, SUMMARY_LIMIT))
    }

    /// Whether its rank has yet to say more than the error's type.
    pub(crate) fn is_undescribed(&self) -> bool {
        self.is_symptom && self.message.ends_with(UNDESCRIBED)
    }

    /// Whether the engine only saw a peer go, which that peer may yet explain.
    pub(crate) fn is_a_closed_connection(&self) -> bool {
        self.kind == CauseKind::Engine && mentions(&self.message, &BROKEN_CONNECTION)
    }

    /// Whether the engine has grown tired of waiting, which says nothing of why it had to.
    pub(crate) fn is_a_timeout(&self) -> bool {
        self.kind == CauseKind::Engine && mentions(&self.message, &["timed out", "timeout"])
    }

    /// Whether the error was raised on this rank.
    pub fn was_raised_by(&self, rank: u32) -> bool {
        let is_an_error = matches!(self.kind, CauseKind::Error | CauseKind::Engine)
            || (self.kind == CauseKind::Uneven && self.message.contains(ENGINE_SAID));
        is_an_error && self.reporter == rank
    }

    /// The status with which this rank should end.
    pub fn exit_status(&self, rank: u32) -> i32 {
        match self.kind {
            CauseKind::Stall | CauseKind::Teardown | CauseKind::Mismatch | CauseKind::Deadlock => {
                EXIT_STALLED
            }
            _ if self.was_raised_by(rank) => EXIT_FAILED,
            _ => EXIT_FOLLOWED,
        }
    }
}
