//! A failure as programs read it: torchrun's error file, and the JSON report.

use serde_json::{Value, json};

use super::{death, restart};
use crate::lifeline::{Cause, CauseKind, Replica};
use crate::text;

const REPORT_VERSION: u32 = 1;
/// torchrun blames the smallest timestamp in whole seconds, and stamps a lost rank when it sees it.
const FOLLOWER_DELAY_S: u64 = 3;

pub fn error_file(cause: &Cause, rank: u32, now_us: u64) -> Value {
    let seconds = cause.time_us / 1_000_000;
    let timestamp =
        if cause.was_raised_by(rank) || (cause.kind, cause.rank) == (CauseKind::Lost, rank) {
            seconds
        } else {
            seconds.max(now_us / 1_000_000) + FOLLOWER_DELAY_S
        };
    let stack = format!("{}\n{}", cause.summary(), text::lines(&cause.traceback));
    let extra = json!({"py_callstack": stack, "timestamp": timestamp.to_string()});
    json!({"message": {"message": cause.summary(), "extraInfo": extra}})
}

/// A stored format: fields may be added, but none may go or change its meaning.
pub fn report(
    cause: &Cause,
    replica: &Replica,
    world_size: Option<u32>,
    scope: Option<&str>,
) -> Value {
    let (restart, restart_reason) = restart::advice(cause, replica, world_size);
    json!({
        "version": REPORT_VERSION,
        "kind": cause.kind,
        "rank": cause.rank,
        "host": cause.host,
        "step": cause.step,
        "message": cause.message,
        "traceback": cause.traceback,
        "summary": cause.summary(),
        "time": cause.time_us as f64 / 1e6,
        "reported_by": cause.reporter,
        "world_size": world_size,
        "scope": scope,
        "death": replica.obituary().map(death::document),
        "restart": restart,
        "restart_reason": restart_reason,
    })
}
