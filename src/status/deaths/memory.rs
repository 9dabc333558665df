//! Whether the kernel has killed a process for lack of memory. Only a count that has risen says so.
//!
//! A killed process can read nothing, so each keeps its counts fresh for another to compare.

use std::path::Path;
use std::time::{Duration, Instant};

use super::cgroup::{self, Cgroup, Gauge, field, number};
use crate::lifeline::{Death, KillCounts, Memory};

const LOOK_EVERY: Duration = Duration::from_millis(900);
/// A loader may take this long to miss its worker.
const WORKER_MISSED_WITHIN: Duration = Duration::from_secs(30);
const HOST_KILLS: &str = "/proc/vmstat";
const HOST_MEMORY: &str = "/proc/meminfo";
const KIB: u64 = 1024;

fn is_near(used: u64, limit: u64) -> bool {
    used >= limit / 10 * 9
}

fn kills(text: Option<String>) -> Option<u64> {
    field(&text?, "oom_kill")
}

fn boot() -> String {
    cgroup::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// A cgroup with a limit, and its usage and statistics.
struct Limited {
    memory: Memory,
    gauges: [Gauge; 2],
    cache: [&'static str; 2],
}

impl Limited {
    fn above(own: &Cgroup) -> Option<Self> {
        let (folder, limit) = own.tightest()?;
        let open = |name| Gauge::open(folder.join(name));
        Some(Self {
            gauges: [open(own.names.usage)?, open("memory.stat")?],
            cache: own.names.cache,
            memory: Memory {
                cgroup: Some(folder.to_string_lossy().into_owned()),
                limit: Some(limit),
                ..Memory::default()
            },
        })
    }

    fn pressure(&self) -> Option<Memory> {
        let ([usage, statistics], limit) = (&self.gauges, self.memory.limit?);
        let usage = number(usage.text()).filter(|&it| is_near(it, limit))?;
        let statistics = statistics.text()?;
        let cache: u64 = self
            .cache
            .iter()
            .filter_map(|it| field(&statistics, it))
            .sum();
        let used = Some(usage.saturating_sub(cache)).filter(|&it| is_near(it, limit));
        used.map(|_| Memory {
            used,
            ..self.memory.clone()
        })
    }
}

/// This process's own counts.
pub struct MemoryWatch {
    /// Its list of cgroups, the host's kills, the host's memory, and its own.
    gauges: [Option<Gauge>; 4],
    listing: Option<String>,
    cgroup: Option<(Cgroup, Gauge)>,
    limited: Option<Limited>,
    counts: KillCounts,
    /// The counts before they last rose, and when that was seen.
    before_kill: Option<(KillCounts, Instant)>,
    looked: Instant,
}

impl MemoryWatch {
    pub fn new() -> Self {
        let paths = [
            "/proc/self/cgroup",
            HOST_KILLS,
            HOST_MEMORY,
            "/proc/self/status",
        ];
        let mut watch = Self {
            gauges: paths.map(Gauge::open),
            listing: None,
            cgroup: None,
            limited: None,
            counts: KillCounts {
                boot: boot(),
                ..KillCounts::default()
            },
            before_kill: None,
            looked: Instant::now(),
        };
        watch.counts = watch.read();
        watch
    }

    /// Gives its descriptors back.
    pub fn close(&mut self) {
        (self.gauges, self.cgroup, self.limited) = Default::default();
    }

    pub fn counts(&self) -> &KillCounts {
        &self.counts
    }

    /// Looks again, if that is due. True if the counts are news.
    pub fn advance(&mut self) -> bool {
        if self.looked.elapsed() < LOOK_EVERY {
            return false;
        }
        self.looked = Instant::now();
        let (new, old) = (self.read(), &self.counts);
        let has_risen = match (&new.in_cgroup, &old.in_cgroup) {
            (Some(new), Some(old)) => new.1 == old.1 && new.2 > old.2,
            _ => new.on_host > old.on_host,
        };
        if has_risen {
            self.before_kill = Some((old.clone(), self.looked));
        }
        let resident = |it: &KillCounts| it.pressure.as_ref().map(|it| it.resident.unwrap_or(0));
        let has_moved = match (resident(&new), resident(old)) {
            (Some(new), Some(old)) => new.abs_diff(old) > old / 20,
            (new, old) => new != old,
        };
        let is_news = has_moved || (new.on_host, &new.in_cgroup) != (old.on_host, &old.in_cgroup);
        if is_news {
            self.counts = new;
        }
        is_news
    }

    /// The figures, if the kernel has lately killed a process beside this one.
    pub fn recent_kill(&self) -> Option<Memory> {
        let before = (self.before_kill.iter()).filter(|it| it.1.elapsed() < WORKER_MISSED_WITHIN);
        let mut all = std::iter::once(&self.counts).chain(before.map(|it| &it.0));
        all.find_map(|counts| match explain(counts)? {
            Death::OutOfMemory(memory) => Some(Memory {
                resident: None,
                ..memory
            }),
            _ => None,
        })
    }

    fn read(&mut self) -> KillCounts {
        let [listing, on_host, host, own] = &self.gauges;
        let text = |gauge: &Option<Gauge>| gauge.as_ref()?.text();
        // A launcher may move a process after it has started.
        if let Some(now) = text(listing).filter(|now| self.listing.as_ref() != Some(now)) {
            let found = Cgroup::of(self.listing.insert(now));
            self.limited = found.as_ref().and_then(Limited::above);
            self.cgroup = found.and_then(|it| Gauge::open(&it.kills).map(|gauge| (it, gauge)));
        }
        let in_cgroup = self.cgroup.as_ref().and_then(|(it, gauge)| {
            Some((
                it.folder.to_str()?.to_owned(),
                it.inode,
                kills(gauge.text())?,
            ))
        });
        let is_short = |it: &Memory| {
            it.used
                .zip(it.limit)
                .is_some_and(|(used, limit)| is_near(used, limit))
        };
        let pressure = (self.limited.as_ref().and_then(Limited::pressure))
            .or_else(|| Some(of_host(text(host))).filter(is_short));
        KillCounts {
            boot: self.counts.boot.clone(),
            on_host: kills(text(on_host)),
            in_cgroup,
            pressure: pressure.map(|memory| Memory {
                resident: text(own)
                    .and_then(|it| field(&it, "VmRSS:"))
                    .map(|it| it * KIB),
                ..memory
            }),
        }
    }
}

pub fn of_host(text: Option<String>) -> Memory {
    let bytes = |name| field(text.as_ref()?, name)?.checked_mul(KIB);
    let limit = bytes("MemTotal:");
    Memory {
        limit,
        used: (limit.zip(bytes("MemAvailable:"))).map(|(all, free)| all.saturating_sub(free)),
        ..Memory::default()
    }
}

/// Compares the counts of a process that has gone with today's. `None` if this one cannot.
pub fn explain(counts: &KillCounts) -> Option<Death> {
    if counts.boot.is_empty() || counts.boot != boot() {
        return None;
    }
    // Another container has other cgroups under the same names.
    let theirs = counts
        .in_cgroup
        .as_ref()
        .and_then(|(folder, inode, before)| {
            let found = Cgroup::at(Path::new(folder)).filter(|it| it.inode == *inode)?;
            Some((kills(cgroup::read(&found.kills))? > *before, found))
        });
    let has_risen = match &theirs {
        Some((has_risen, _)) => *has_risen,
        None => kills(cgroup::read(HOST_KILLS))? > counts.on_host?,
    };
    if !has_risen {
        // Daemons such as earlyoom kill for memory too, and raise no count.
        return counts.pressure.is_none().then_some(Death::NotForMemory);
    }
    let last_seen = counts.pressure.clone();
    let reached = theirs.as_ref().and_then(|(_, it)| limit_reached(it));
    // With its cgroup out of sight, the host's size may have had no part in it.
    let is_host = theirs.is_some() || counts.in_cgroup.is_none();
    let host = || Memory {
        limit: of_host(cgroup::read(HOST_MEMORY)).limit.filter(|_| is_host),
        ..Memory::default()
    };
    Some(Death::OutOfMemory(Memory {
        resident: last_seen.as_ref().and_then(|it| it.resident),
        ..reached.or(last_seen).unwrap_or_else(host)
    }))
}

/// Unless the cgroup's peak shows that it never came near its limit.
fn limit_reached(own: &Cgroup) -> Option<Memory> {
    let (folder, limit) = own.tightest()?;
    let peak = number(cgroup::read(folder.join(own.names.peak)));
    peak.is_none_or(|peak| is_near(peak, limit))
        .then(|| Memory {
            cgroup: Some(folder.to_string_lossy().into_owned()),
            limit: Some(limit),
            used: peak,
            resident: None,
        })
}
