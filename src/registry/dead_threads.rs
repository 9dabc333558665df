//! The last few of this process's threads that died of an error. A rank that waits for such a thread
//! looks only idle, so a report shows them. A forked child starts with none.

use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use crate::os::fork::PerProcess;
use crate::sync::plain;
use crate::text;

const KEPT: usize = 4;
const TEXT_LIMIT: usize = 256;

/// A thread that an error ended. Its texts are not escaped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeadThread {
    pub name: String,
    /// Such as "OSError: no such shard".
    pub error: String,
    /// Such as "data.py:31 in read".
    pub place: Option<String>,
}

fn kept() -> MutexGuard<'static, Vec<DeadThread>> {
    static THREADS: PerProcess<Mutex<Vec<DeadThread>>> = PerProcess::new();
    plain::lock(THREADS.get())
}

pub fn note(name: String, error: String, place: Option<String>) {
    let cut = |text| text::cut(text, TEXT_LIMIT);
    let thread = DeadThread {
        name: cut(name),
        error: cut(error),
        place: place.map(cut),
    };
    let mut kept = kept();
    if kept.len() == KEPT {
        kept.remove(0);
    }
    kept.push(thread);
}

/// The oldest first.
pub fn latest() -> Vec<DeadThread> {
    kept().clone()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_few_are_kept_and_long_texts_are_cut() {
        for number in 0..KEPT + 2 {
            note(number.to_string(), "é".repeat(TEXT_LIMIT), None);
        }
        let latest = latest();
        let names: Vec<_> = latest.iter().map(|thread| thread.name.as_str()).collect();
        assert_eq!(names, ["2", "3", "4", "5"]);
        assert!(latest[0].error.len() <= TEXT_LIMIT);
    }
}
