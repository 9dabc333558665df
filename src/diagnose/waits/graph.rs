//! The wait-for graph. Ranks point to waits and waits to ranks, so a collective in which thousands
//! wait for thousands costs their sum, not their product.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::mismatch::Mismatch;
use super::view::{Blocked, View};
use super::wait::{Needs, Wait, is_transfer};
use super::{Finding, Kind, Side};
use crate::calls::{Doubt, Doubts, Operation};
use crate::lifeline::RankSet;

#[derive(Clone, Copy, PartialEq)]
pub enum Rigour {
    /// Nothing with a doubt is stuck.
    Proof,
    /// A wait with a doubt is stuck if all whom it names are.
    Suspicion,
}

/// What ranks must have in common to share a wait.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Collective(usize, u64, Needs),
    Mismatch(usize, u64),
    AnySource(usize),
}

struct Node<'a> {
    wait: Wait,
    /// The first waiter's call.
    blocked: Blocked<'a>,
    waiters: Vec<u32>,
    is_mismatch: bool,
}

pub struct Graph<'a> {
    view: &'a View<'a>,
    waits: Vec<Node<'a>>,
    shared: HashMap<Shared, usize>,
    /// For each rank, the waits that it is in, and the waits that name it.
    waits_of: Vec<Vec<usize>>,
    waits_for: Vec<Vec<usize>>,
}

/// The ranks and the waits that only each other could free.
pub struct Stuck {
    ranks: Vec<bool>,
    waits: Vec<bool>,
}

impl<'a> Graph<'a> {
    pub fn new(view: &'a View<'a>, mismatches: &[Mismatch]) -> Self {
        let mut graph = Self {
            view,
            waits: Vec::new(),
            shared: HashMap::new(),
            waits_of: vec![Vec::new(); view.ranks.len()],
            waits_for: vec![Vec::new(); view.ranks.len()],
        };
        let entered = mismatches.iter();
        let entered =
            entered.filter(|it| it.is_open && view.groups[it.group].have_all_entered(it.number));
        let mismatched: HashSet<_> = entered.map(|it| (it.group, it.number)).collect();
        let mut sends = HashMap::<_, Vec<_>>::new();
        for &it in view.ranks.iter().flat_map(|rank| &rank.blocked) {
            if it.call.operation == Operation::Send {
                sends
                    .entry((it.group, it.member.peer(it.call)))
                    .or_default()
                    .push(it);
            }
        }
        for (rank, state) in (0..).zip(&view.ranks) {
            for &blocked in &state.blocked {
                let offered = sends.get(&(blocked.group, Some(blocked.member.rank)));
                let wait = graph.wait_of(blocked, &mismatched, offered.map_or(&[], |it| it));
                graph.waits[wait].waiters.push(rank);
                graph.waits_of[rank as usize].push(wait);
            }
        }
        for (index, node) in graph.waits.iter().enumerate() {
            for &rank in &node.wait.awaited {
                graph.waits_for[rank as usize].push(index);
            }
        }
        graph.settle_transfers();
        graph
    }

    /// The index of the wait, which is added if it is new.
    fn wait_of(
        &mut self,
        blocked: Blocked<'a>,
        mismatched: &HashSet<(usize, u64)>,
        offered: &[Blocked],
    ) -> usize {
        let Blocked { member, call, .. } = blocked;
        let (view, place) = (self.view, (blocked.group, call.number));
        let group = &view.groups[blocked.group];
        let shared = if mismatched.contains(&place) && call.operation.is_collective() {
            Shared::Mismatch(place.0, place.1)
        } else if call.operation.is_collective() {
            Shared::Collective(place.0, place.1, Needs::of(blocked))
        } else if let Some(peer) = member.peer(call) {
            return self.add(Wait::for_peer(group, blocked, peer), blocked, false);
        } else if let Some(send) = offered.iter().find(|it| is_transfer(it.call, call)) {
            let mut wait = Wait::for_any_source(vec![group.members[send.member.rank as usize]]);
            wait.looks_matched = true;
            return self.add(wait, blocked, false);
        } else {
            Shared::AnySource(blocked.group)
        };
        if let Some(&index) = self.shared.get(&shared) {
            return index;
        }
        let mut members = group.members.clone();
        let wait = match shared {
            Shared::Collective(_, number, needs) => Wait::for_collective(group, number, needs),
            Shared::Mismatch(..) => Wait {
                awaited: members,
                ..Wait::default()
            },
            Shared::AnySource(_) => {
                // Its waiters wait for each other too, unless one is all that is left.
                let left = members
                    .iter()
                    .filter(|&&it| !view.ranks[it as usize].is_gone);
                if left.count() == 1 && members.len() > 1 {
                    members.remove(member.rank as usize);
                }
                Wait::for_any_source(members)
            }
        };
        let index = self.add(wait, blocked, matches!(shared, Shared::Mismatch(..)));
        self.shared.insert(shared, index);
        index
    }

    fn add(&mut self, wait: Wait, blocked: Blocked<'a>, is_mismatch: bool) -> usize {
        self.waits.push(Node {
            wait,
            blocked,
            waiters: Vec::new(),
            is_mismatch,
        });
        self.waits.len() - 1
    }

    /// A send and its receive wait for the engine, not for each other. But a rank that is blocked in
    /// several calls does not say which have ended, so that holds only if all of them look matched.
    fn settle_transfers(&mut self) {
        let unmatched = |node: &&Node| !node.wait.looks_matched && !node.wait.awaited.is_empty();
        let waiters = self
            .waits
            .iter()
            .filter(unmatched)
            .flat_map(|node| &node.waiters);
        let mut todo: Vec<u32> = waiters.copied().collect();
        let mut is_seen = vec![false; self.waits_for.len()];
        while let Some(rank) = todo.pop() {
            if !std::mem::replace(&mut is_seen[rank as usize], true) {
                for &index in &self.waits_for[rank as usize] {
                    let node = &mut self.waits[index];
                    if std::mem::take(&mut node.wait.looks_matched) {
                        todo.extend(&node.waiters);
                    }
                }
            }
        }
        for node in self.waits.iter_mut().filter(|node| node.wait.looks_matched) {
            node.wait.awaited.clear();
        }
    }

    /// Starts with everything stuck, and frees whatever something free could free.
    pub fn stuck(&self, rigour: Rigour) -> Stuck {
        let is_barred = |doubts: Doubts| rigour == Rigour::Proof && !doubts.is_empty();
        let ranks = &self.view.ranks;
        // How many of the things that each points to may come free while it stays stuck.
        let of_waits = self.waits.iter().map(
            |Node {
                 wait, is_mismatch, ..
             }| {
                let gone = wait
                    .awaited
                    .iter()
                    .filter(|&&it| ranks[it as usize].is_gone)
                    .count();
                match wait.doubts.is_empty() {
                    _ if is_barred(wait.doubts) || gone == wait.awaited.len() => -1,
                    true if *is_mismatch => 0,
                    true => wait.awaited.len() as isize - 1,
                    false => gone as isize,
                }
            },
        );
        let of_ranks =
            ranks
                .iter()
                .zip(&self.waits_of)
                .map(|(rank, waits)| match waits.len() as isize - 1 {
                    _ if is_barred(rank.doubts) => -1,
                    spare if rank.doubts.has(Doubt::AnyRequest) => spare.min(0),
                    spare => spare,
                });
        let mut spare: Vec<isize> = of_ranks.chain(of_waits).collect();
        let mut freed: Vec<usize> = (0..spare.len()).filter(|&it| spare[it] < 0).collect();
        while let Some(node) = freed.pop() {
            let mut release = |other: usize| {
                spare[other] -= 1;
                if spare[other] == -1 {
                    freed.push(other);
                }
            };
            match node.checked_sub(ranks.len()) {
                Some(wait) => {
                    (self.waits[wait].waiters.iter()).for_each(|&it| release(it as usize))
                }
                None => (self.waits_for[node].iter()).for_each(|it| release(ranks.len() + it)),
            }
        }
        let mut is_stuck: Vec<bool> = spare.iter().map(|&spare| spare >= 0).collect();
        Stuck {
            waits: is_stuck.split_off(ranks.len()),
            ranks: is_stuck,
        }
    }

    /// Whether a rank is blocked in the mismatch, and all members are stuck.
    pub fn holds(&self, mismatch: &Mismatch, stuck: &Stuck) -> bool {
        let wait = self
            .shared
            .get(&Shared::Mismatch(mismatch.group, mismatch.number));
        wait.is_some_and(|&wait| stuck.waits[wait])
    }

    pub fn waits_on(&self, group: usize) -> bool {
        self.waits.iter().any(|node| node.blocked.group == group)
    }

    /// A cycle among the stuck, without those that only wait for it.
    pub fn deadlock(&self, stuck: &Stuck) -> Option<Finding> {
        let mut rank = stuck.ranks.iter().position(|&is_stuck| is_stuck)?;
        let (mut path, mut places) = (Vec::new(), HashMap::new());
        let start = loop {
            let wait = *self.waits_of[rank].iter().find(|&&it| stuck.waits[it])?;
            if let Some(start) = places.insert(wait, path.len()) {
                break start;
            }
            path.push(wait);
            let awaited = self.waits[wait].wait.awaited.iter().map(|&it| it as usize);
            let awaited = awaited.filter(|&it| stuck.ranks[it]);
            rank = awaited.min_by_key(|&it| self.waits_of[it].contains(&wait))?;
        };
        let cycle = &path[start..];
        let (mut sides, mut doubts) = (Vec::new(), Doubts::NONE);
        for (&earlier, &wait) in cycle.iter().cycle().skip(cycle.len() - 1).zip(cycle) {
            let awaited = self.waits[earlier].wait.awaited.iter().copied();
            let is_in =
                |&it: &u32| stuck.ranks[it as usize] && self.waits_of[it as usize].contains(&wait);
            let ranks: RankSet = awaited.filter(is_in).collect();
            doubts |= self.waits[wait].wait.doubts;
            // One rank without a doubt is enough to hold a side.
            let of_ranks = || ranks.iter().map(|it| self.view.ranks[it as usize].doubts);
            if !of_ranks().any(Doubts::is_empty) {
                doubts |= of_ranks().collect::<Doubts>();
            }
            sides.push(self.side(wait, ranks));
        }
        let ranks = sides.iter().flat_map(|side| side.ranks.iter()).collect();
        Some(Finding {
            is_proven: doubts.is_empty(),
            doubts,
            ..self.finding(Kind::Deadlock, ranks, sides)
        })
    }

    /// The ranks at the ends of the chains: they are awaited, and wait for nobody.
    pub fn absent(&self) -> Option<Finding> {
        let ends = |wait: usize| {
            let awaited = self.waits[wait].wait.awaited.iter().copied();
            awaited.filter(|&rank| self.waits_of[rank as usize].is_empty())
        };
        // A receive from any source, or a member with no record, names ranks that may not matter.
        let is_vague = |wait: usize| {
            let Wait {
                awaited, doubts, ..
            } = &self.waits[wait].wait;
            !doubts.is_empty() && awaited.len() > 1
        };
        let mut last: Vec<usize> = (0..self.waits.len())
            .filter(|&it| ends(it).next().is_some())
            .collect();
        if !last.iter().all(|&it| is_vague(it)) {
            last.retain(|&it| !is_vague(it));
        }
        let ranks: RankSet = last.iter().flat_map(|&it| ends(it)).collect();
        let finished = ranks
            .iter()
            .filter(|&it| self.view.ranks[it as usize].is_gone)
            .collect();
        let found = self.finding(Kind::Absent, ranks, self.largest_first(last)?);
        Some(Finding { finished, ..found })
    }

    /// The ranks in calls that everyone has posted.
    pub fn engine(&self) -> Option<Finding> {
        let posted = (0..self.waits.len()).filter(|&it| self.waits[it].wait.awaited.is_empty());
        let sides = self.largest_first(posted.collect())?;
        let ranks = sides.iter().flat_map(|side| side.ranks.iter()).collect();
        Some(self.finding(Kind::Engine, ranks, sides))
    }

    /// One side for each call, as the root of a collective and the others may have a wait each.
    fn largest_first(&self, waits: Vec<usize>) -> Option<Vec<Side>> {
        let (mut sides, mut places) = (Vec::<Side>::new(), HashMap::new());
        for wait in waits {
            let Node {
                blocked, waiters, ..
            } = &self.waits[wait];
            let ranks = waiters.iter().copied().collect();
            let place = match blocked.call.operation.is_collective() {
                true => *places
                    .entry((blocked.group, blocked.call.number))
                    .or_insert(sides.len()),
                false => sides.len(),
            };
            match sides.get_mut(place) {
                Some(side) => _ = side.ranks.absorb(&ranks),
                None => sides.push(self.side(wait, ranks)),
            }
        }
        sides.sort_by_key(|side| Reverse(side.ranks.len()));
        Some(sides).filter(|sides| !sides.is_empty())
    }

    /// These ranks, with the call that the first of them has in this wait.
    fn side(&self, wait: usize, ranks: RankSet) -> Side {
        let own = ranks.iter().next().and_then(|rank| {
            let index = self.waits_of[rank as usize]
                .iter()
                .position(|&it| it == wait)?;
            Some(self.view.ranks[rank as usize].blocked[index])
        });
        let blocked = own.unwrap_or(self.waits[wait].blocked);
        self.view.groups[blocked.group].side(ranks, blocked.member, blocked.call)
    }

    fn finding(&self, kind: Kind, ranks: RankSet, sides: Vec<Side>) -> Finding {
        Finding {
            kind,
            ranks,
            is_proven: false,
            doubts: Doubts::NONE,
            sides,
            finished: RankSet::default(),
            waiting: self.view.waiting(),
        }
    }
}
