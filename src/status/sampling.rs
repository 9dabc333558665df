//! Samples this rank's trainer for as long as somebody keeps asking, on a thread of its own.
//!
//! All who ask share that thread. It ends soon after the last request, so an asker may just vanish.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::protocol::{LONGEST_SAMPLING, SAMPLING_LEASE};
use crate::diagnose::Item;
use crate::diagnose::slow::Activity;
use crate::inspect::{self, Glimpse, Sampler};
use crate::os::join::Joinable;
use crate::os::monitor::Monitor;
use crate::os::{bare_thread, peer_thread, process};
use crate::{Deadline, calls};

const MEAN_PAUSE: Duration = Duration::from_millis(10);
/// It pauses for this many times what a glimpse costs, and so uses under 2% of a core.
const THRIFT: u32 = 60;
/// The first glimpse of each place costs far more than the rest, so the median of these counts.
const COSTS_KEPT: usize = 15;
const NAMING_PATIENCE: Duration = Duration::from_millis(1200);

#[derive(Clone)]
struct Sample {
    at: Instant,
    glimpse: Arc<Glimpse>,
    is_in_call: bool,
}

#[derive(Default)]
struct Log {
    samples: VecDeque<Sample>,
    /// The end of sampling, and that of its signals. The first is `None` while no thread samples.
    leases: [Option<Instant>; 2],
}

#[derive(Default)]
pub struct Sampling {
    log: Arc<Monitor<Log>>,
    thread: Option<Joinable>,
}

impl Sampling {
    /// Starts it, or has it go on.
    pub fn renew(&mut self, may_signal: bool) {
        let (mut log, end) = (self.log.lock(), Instant::now() + SAMPLING_LEASE);
        if log.leases[0].is_none() {
            // The last thread may be on its way out. The next request then starts this one.
            self.thread = (self.thread.take()).and_then(|it| it.join(Deadline::Now).err());
            let shared = Arc::clone(&self.log);
            let body = move || Sampler::with(|sampler| sample(sampler, &shared));
            if self.thread.is_some() {
                return;
            }
            self.thread = bare_thread::spawn(c"unhang-status", body);
        }
        log.leases[0] = self.thread.as_ref().map(|_| end);
        log.leases[1] = may_signal.then_some(end).or(log.leases[1]);
    }

    /// Gives what makes a profile of the last `span`, which reads files.
    pub fn profile(&self, span: Duration) -> impl FnOnce() -> Vec<Item> + Send + use<> {
        let (log, now) = (Arc::clone(&self.log), Instant::now());
        move || {
            let mut samples = log.lock().samples.clone();
            samples.retain(|it| now.saturating_duration_since(it.at) <= span);
            profile(&samples).unwrap_or_default()
        }
    }

    /// Ends it. Gives what is left to do: to wait for its thread.
    pub fn stop(&mut self) -> impl FnOnce(Deadline) + use<> {
        self.log.lock().leases = [None; 2];
        self.log.notify();
        let thread = std::mem::take(self).thread;
        move |deadline| _ = thread.map(|it| it.join(deadline))
    }
}

fn sample(sampler: &mut Sampler, log: &Monitor<Log>) {
    let own_id = process::thread_id() as u32;
    let used = || Duration::from_nanos(peer_thread::cpu_ns(own_id).unwrap_or(0));
    let (mut costs, mut before) = ([Duration::ZERO; COSTS_KEPT], used());
    for turn in 0.. {
        let mut sorted = costs;
        sorted.sort();
        // Even pauses could keep time with the steps.
        let chance = f64::from(getrandom::u32().unwrap_or(1 << 31)) / f64::from(1u32 << 31);
        let pause = MEAN_PAUSE
            .max(sorted[COSTS_KEPT / 2] * THRIFT)
            .mul_f64(chance);
        let mut locked = log.wait(Deadline::after(pause), |log| log.leases[0].is_none());
        let at = Instant::now();
        let [goes_on, may_signal] = locked.leases.map(|end| end > Some(at));
        if !goes_on {
            return *locked = Log::default();
        }
        if (locked.samples.front()).is_some_and(|it| at - it.at > LONGEST_SAMPLING) {
            locked.samples.pop_front();
        }
        drop(locked);
        let is_in_call = calls::blocked_at().is_some();
        if let Some(glimpse) = sampler.glimpse(may_signal && !is_in_call) {
            log.lock().samples.push_back(Sample {
                at,
                glimpse,
                is_in_call,
            });
        }
        let now = used();
        costs[turn % COSTS_KEPT] = now.saturating_sub(std::mem::replace(&mut before, now));
    }
}

/// `None` with no names, as a wait in the engine would then pass for work.
fn profile(samples: &VecDeque<Sample>) -> Option<Vec<Item>> {
    let mut alike = BTreeMap::new();
    for sample in samples {
        let key = (Arc::as_ptr(&sample.glimpse), sample.is_in_call);
        alike.entry(key).or_insert((sample, 0)).1 += 1;
    }
    let addresses = alike.values().flat_map(|it| &it.0.glimpse.addresses);
    let names = inspect::name(addresses.copied().collect(), NAMING_PATIENCE)?;
    let counted = alike.into_values().map(|(sample, count)| {
        let glimpse = &sample.glimpse;
        let native = glimpse.addresses.iter().filter_map(|it| names.get(it));
        let frames = Vec::from_iter(glimpse.python.iter().chain(native.flatten()).cloned());
        let activity = Activity::of(&frames, sample.is_in_call, glimpse.waits_for_stage);
        (frames, activity, count)
    });
    Some(Item::of_samples(counted))
}
