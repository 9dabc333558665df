//! For how long this process has stood still, judged from one snapshot to the next.
//!
//! It is still while the user's frames stay the same, and it and its descendants use next to no CPU.
//! unhang's own threads do not count, so looking does not disturb it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::processes;
use crate::calls;
use crate::diagnose::is_unhangs;
use crate::inspect::{Frame, Snapshot};
use crate::os::fork::PerProcess;
use crate::sync::plain::lock;

/// An idle engine's threads wake all the time, so a twentieth of a core is allowed for.
const IDLE_SHARE: u32 = 20;
/// Other processes' time is counted in ticks of 10 ms.
const SLACK: Duration = Duration::from_millis(30);

#[derive(Clone)]
struct Look {
    at: Instant,
    calls: Option<u64>,
    places: Vec<(u32, Vec<Frame>)>,
    threads: BTreeMap<u32, Duration>,
    descendants: Duration,
}

impl Look {
    fn new(snapshot: &Snapshot) -> Self {
        let threads = || snapshot.threads.iter().filter(|it| !is_unhangs(it));
        let places = threads().map(|thread| {
            let own = thread.stack.frames.iter().filter(|it| !it.is_library);
            (thread.id, Vec::from_iter(own.cloned()))
        });
        let times = threads().map(|it| (it.id, Duration::from_nanos(it.cpu_ns)));
        Self {
            at: Instant::now(),
            calls: calls::total(),
            places: places.filter(|(_, frames)| !frames.is_empty()).collect(),
            threads: times.collect(),
            descendants: processes::descendants_cpu(snapshot.pid),
        }
    }

    fn is_as(&self, earlier: &Self) -> bool {
        let more = |(id, now): (_, &Duration)| {
            now.saturating_sub(earlier.threads.get(id).copied().unwrap_or_default())
        };
        let used = self.threads.iter().map(more).sum::<Duration>()
            + self.descendants.abs_diff(earlier.descendants);
        (self.calls, &self.places) == (earlier.calls, &earlier.places)
            && used <= SLACK + (self.at - earlier.at) / IDLE_SHARE
    }
}

/// Takes the newest snapshot into account. It is zero for the first.
pub fn still_for(snapshot: &Snapshot) -> Duration {
    static FIRST_AND_LAST: PerProcess<Mutex<Option<[Look; 2]>>> = PerProcess::new();
    let now = Look::new(snapshot);
    let mut kept = lock(FIRST_AND_LAST.get());
    let still = kept
        .take()
        .filter(|both| both.iter().all(|it| now.is_as(it)));
    let first = still.map_or_else(|| now.clone(), |[first, _]| first);
    let span = now.at - first.at;
    *kept = Some([first, now]);
    span
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::inspect::Thread;

    #[test]
    fn only_the_users_own_threads_count() {
        let look = |own_ms: u64, housekeeping_ms: u64| {
            let thread = |id, ms: u64| Thread {
                id,
                is_housekeeping: id == 2,
                cpu_ns: ms * 1_000_000,
                ..Thread::default()
            };
            let threads = vec![thread(1, own_ms), thread(2, housekeeping_ms)];
            let snapshot = Snapshot {
                threads,
                ..Snapshot::default()
            };
            Look {
                calls: None,
                ..Look::new(&snapshot)
            }
        };
        let first = look(500, 0);
        assert!(look(510, 90_000).is_as(&first));
        assert!(!look(90_000, 0).is_as(&first));
    }

    #[test]
    fn a_grandchilds_work_counts_while_it_lives() {
        let script = "(while kill -0 $$; do :; done 2>/dev/null) & wait";
        let mut shell = Command::new("sh").args(["-c", script]).spawn().unwrap();
        let end = crate::Deadline::after(Duration::from_secs(60));
        while processes::descendants_cpu(shell.id()) <= SLACK && !end.has_passed() {
            std::thread::sleep(Duration::from_millis(20));
        }
        shell.kill().and_then(|()| shell.wait()).unwrap();
        assert!(!end.has_passed());
    }
}
