//! Whether starting the job again can help. Where the cause does not show it, that is unknown.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::lifeline::{Cause, CauseKind, Death, Replica};

const MAY_HELP: &str = "may_help";
const WILL_NOT_HELP: &str = "will_not_help";
const UNKNOWN: &str = "unknown";

/// Equal for errors that differ only in their numbers, such as a rank, a shard or a device.
/// An exit status alone says too little to have one.
pub fn likeness(message: &str) -> Option<u64> {
    let words: String = message.chars().filter(|it| !it.is_ascii_digit()).collect();
    let is_a_status = ["SystemExit:", "the program called exit()"].contains(&words.trim_end());
    (!is_a_status).then(|| BuildHasherDefault::<DefaultHasher>::default().hash_one(words))
}

pub fn is_on_every_rank(cause: &Cause, replica: &Replica, world_size: Option<u32>) -> bool {
    let alike = replica.alike().zip(world_size);
    cause.kind == CauseKind::Error
        && alike.is_some_and(|((kept, ranks), size)| {
            ranks.covers(size) && Some(*kept) == likeness(&cause.message)
        })
}

/// The answer, and its reason.
pub fn advice(
    cause: &Cause,
    replica: &Replica,
    world_size: Option<u32>,
) -> (&'static str, &'static str) {
    let obituary = replica.obituary();
    let was_signalled =
        replica.signalled().contains(cause.rank) && !cause.message.starts_with("KeyboardInterrupt");
    match (cause.kind, obituary.map(|it| &it.death)) {
        (_, Some(Death::OutOfMemory(_))) => (UNKNOWN, "the job may need as much memory again"),
        (CauseKind::Engine, _) => (UNKNOWN, "the engine gave up, and nothing shows why"),
        (_, Some(Death::Signal(words))) if words.is_a_crash() => {
            (UNKNOWN, "a crash may be a bug, or the hardware")
        }
        (_, Some(Death::Signal(_))) => (MAY_HELP, "a rank was told to end, as in a preemption"),
        (_, Some(Death::Silent(Some(counts)))) if counts.pressure.is_some() => {
            (UNKNOWN, "a rank was lost while memory was short")
        }
        (_, Some(Death::NotForMemory)) => (
            UNKNOWN,
            "a rank ended on a host that is still up, and nothing shows why",
        ),
        (CauseKind::Lost, _) => (
            MAY_HELP,
            "a rank was lost, as when it is preempted or its host is shut down",
        ),
        (CauseKind::Orphaned, _) => (MAY_HELP, "the launcher was killed"),
        (CauseKind::Unreachable, _) => (MAY_HELP, "a host was lost"),
        _ if is_on_every_rank(cause, replica, world_size) => {
            (WILL_NOT_HELP, "every rank raised the same error")
        }
        (CauseKind::Error, _) if was_signalled => (
            MAY_HELP,
            "a rank failed after it was told to end, as in a preemption",
        ),
        (CauseKind::Error, _) => (UNKNOWN, "not every rank is known to have raised this error"),
        (CauseKind::Mismatch, _) => (WILL_NOT_HELP, "the ranks make different calls"),
        (CauseKind::Uneven, _) => (WILL_NOT_HELP, "the ranks have different amounts of input"),
        _ => (UNKNOWN, "a hang may depend on timing"),
    }
}
