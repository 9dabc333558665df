//! A job's status: its ranks grouped by stack, the odd ones first.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::evidence::{Evidence, union};
use super::finding::{Finding, Kind};
use super::item::{Item, Threads};
use super::slow::Slow;
use super::waits;
use crate::inspect::{Frame, Stack, Stage, State};
use crate::lifeline::RankSet;
use crate::registry::dead_threads::DeadThread;

/// Where every rank of a job was when it was asked.
#[derive(Clone, Debug)]
pub struct Status {
    pub(super) evidence: Evidence,
    pub(super) finding: Finding,
    pub(super) groups: Vec<Group>,
    /// The ranks that stand out: those of the finding, or else all but the one largest crowd.
    pub(super) odd: RankSet,
}

/// One stack, and all who have it.
#[derive(Clone, Debug)]
pub struct Group {
    pub stack: Stack,
    pub ranks: RankSet,
    pub threads: Vec<(Threads, RankSet)>,
}

impl Group {
    fn trainers(&self) -> RankSet {
        let trainers = self.threads.iter().filter(|(it, _)| it.is_trainer());
        union(trainers.map(|(_, ranks)| ranks))
    }

    /// Whether these threads of its are worth a look. A library's idle threads are not.
    pub fn tells(&self, threads: &Threads, awaited: &BTreeSet<&Stage>) -> bool {
        let is_awaited = threads.works_for.iter().any(|it| awaited.contains(it));
        let is_in_the_way = threads.holds_gil || threads.state == State::Uninterruptible;
        let is_down = threads.is_main && matches!(threads.state, State::Stopped | State::Exited);
        let stands_out = threads.is_trainer() || is_awaited || is_in_the_way || is_down;
        stands_out || !self.own_frames().is_empty()
    }

    fn own_frames(&self) -> Vec<&Frame> {
        let frames = self.stack.frames.iter();
        frames.filter(|frame| !frame.is_library).collect()
    }
}

impl Status {
    pub(crate) fn new(evidence: Evidence) -> Self {
        let (mut finding, mut groups) = (Finding::of(&evidence), groups_in(&evidence));
        // An answer may name any number.
        finding.ranks = finding.ranks.among(&RankSet::all(evidence.world_size));
        let crowds = crowds(&groups, &evidence, &finding);
        let crowd_of: BTreeMap<u32, usize> = (crowds.iter().enumerate())
            .flat_map(|(index, crowd)| crowd.iter().map(move |rank| (rank, index)))
            .collect();
        let awaited = evidence.awaited();
        groups.sort_by_cached_key(|group| {
            let trainers = group.trainers();
            let tells = group.threads.iter().any(|it| group.tells(&it.0, &awaited));
            let placed_by = Some(&trainers).filter(|it| !it.is_empty());
            let ranks = placed_by.unwrap_or(&group.ranks).iter();
            let crowd = ranks.map(|rank| crowd_of.get(&rank).copied().unwrap_or(usize::MAX));
            let is_other = trainers.is_empty();
            (!tells, crowd.max(), is_other, group.ranks.len())
        });
        let odd = match &crowds[..] {
            _ if !finding.ranks.is_empty() => finding.ranks.clone(),
            _ if !evidence.advancing.is_empty() => RankSet::default(),
            [smaller @ .., largest] => union(smaller.iter().filter(|it| it.len() < largest.len())),
            [] => RankSet::default(),
        };
        Self {
            evidence,
            finding,
            groups,
            odd,
        }
    }

    #[doc(hidden)]
    pub fn finding(&self) -> &Finding {
        &self.finding
    }

    #[doc(hidden)]
    pub fn host_of(&self, rank: u32) -> Option<&str> {
        let (host, _) = self.hosts().find(|(_, ranks)| ranks.contains(rank))?;
        Some(host)
    }

    /// For how long each of the finding's ranks has neither advanced, changed its stacks, nor used
    /// the CPU. A rank judges that from its earlier stacks, so it is zero without two looks at them.
    #[doc(hidden)]
    pub fn still_for(&self) -> Duration {
        let (ranks, mut judged, mut least) = (&self.finding.ranks, RankSet::default(), None);
        for (item, by) in &self.evidence.items {
            if let Item::Still(span) | Item::Idle(span) = *item
                && !by.among(ranks).is_empty()
            {
                least = Some(span.min(least.unwrap_or(span)));
            }
            if matches!(item, Item::Still(_)) {
                judged.absorb(by);
            }
        }
        let least = least.filter(|_| ranks.without(&judged).is_empty());
        Duration::from_millis(least.unwrap_or(0))
    }

    /// The waits, if the finding is about them.
    pub(super) fn waits(&self) -> Option<&waits::Finding> {
        use Kind::{Absent, Deadlock, Engine, Mismatch};
        let is_theirs = matches!(self.finding.kind, Absent | Mismatch | Deadlock | Engine);
        self.evidence.waits().filter(|_| is_theirs)
    }

    /// The slow ranks, if the finding is about them.
    pub(super) fn slow(&self) -> Option<&Slow<Frame>> {
        let slow = self.evidence.pace.as_ref()?.slow();
        slow.filter(|_| self.finding.kind == Kind::Slow)
    }

    /// The program that most ranks run.
    pub(super) fn program(&self) -> Option<&str> {
        let programs = self.evidence.each(|item| match item {
            Item::Program(name) => Some(name.as_str()),
            _ => None,
        });
        programs.max_by_key(|(_, by)| by.len()).map(|(it, _)| it)
    }

    pub(super) fn hosts(&self) -> impl Iterator<Item = (&String, &RankSet)> {
        self.evidence.each(|item| match item {
            Item::Host(name) => Some(name),
            _ => None,
        })
    }

    pub(super) fn dead_threads(&self) -> impl Iterator<Item = (&DeadThread, &RankSet)> {
        self.evidence.each(|item| match item {
            Item::Dead(thread) => Some(thread),
            _ => None,
        })
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = (&String, &RankSet)> {
        self.evidence.each(|item| match item {
            Item::Gap(text) => Some(text),
            _ => None,
        })
    }
}

fn groups_in(evidence: &Evidence) -> Vec<Group> {
    let (mut stacks, mut threads) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (item, _) in &evidence.items {
        if let Item::Stack(hash, stack) = item {
            stacks.insert(hash, stack);
        }
    }
    for (item, ranks) in &evidence.items {
        if let Item::Threads(hash, alike) = item
            && let Some(&stack) = stacks.get(hash)
        {
            let found = (alike.clone(), ranks.clone());
            threads.entry(stack).or_default().push(found);
        }
    }
    let group = |(stack, threads): (&Stack, Vec<(Threads, RankSet)>)| Group {
        stack: stack.clone(),
        ranks: union(threads.iter().map(|(_, ranks)| ranks)),
        threads,
    };
    threads.into_iter().map(group).collect()
}

/// The ranks whose main threads are at one place in the user's code, the most telling first: those
/// of the finding, then the few, then those that lag.
fn crowds(groups: &[Group], evidence: &Evidence, finding: &Finding) -> Vec<RankSet> {
    let mut places = BTreeMap::<_, RankSet>::new();
    for group in groups {
        let place = places.entry(group.own_frames()).or_default();
        place.absorb(&group.trainers());
    }
    let mut crowds: Vec<_> = places.into_values().filter(|it| !it.is_empty()).collect();
    crowds.sort_by_cached_key(|crowd| {
        let theirs = evidence.progress();
        let theirs = theirs.filter(|(_, ranks)| !ranks.among(crowd).is_empty());
        (
            crowd.among(&finding.ranks).is_empty(),
            crowd.len(),
            theirs.map(|(at, _)| (at.step, at.collectives)).min(),
            crowd.iter().next(),
        )
    });
    crowds
}
