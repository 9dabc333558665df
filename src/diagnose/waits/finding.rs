//! What the waits come to, and the one line that says it.

use crate::calls::{Call, CallState, Doubts, Operation};
use crate::lifeline::RankSet;
use crate::text;

const SIDES_SHOWN: usize = 4;

/// Why ranks wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// They wait for ranks that are somewhere else.
    Absent,
    /// They made different calls at one place in a group's order.
    Mismatch,
    /// Their waits form a cycle.
    Deadlock,
    /// Everyone has posted the call that they are in.
    Engine,
}

/// Ranks that are in one call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Side {
    /// The job's ranks.
    pub ranks: RankSet,
    /// The group's name.
    pub group: String,
    /// The call that one of them made. Here its root or peer is a rank of the job.
    pub call: Call,
}

/// The conclusion.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Its kind.
    pub kind: Kind,
    /// The ranks to look at, never their victims. In a mismatch with no largest side, all sides.
    pub ranks: RankSet,
    /// Whether the ranks can never go on. Only a mismatch or a deadlock is ever proven.
    pub is_proven: bool,
    /// Why a mismatch or a deadlock is not proven.
    pub doubts: Doubts,
    /// A mismatch's sides, the smallest first. A cycle's, each waiting for the next. Otherwise the
    /// calls at the ends of the chains, the largest first. There is at least one.
    pub sides: Vec<Side>,
    /// Those of the absent ranks that have finished.
    pub finished: RankSet,
    /// Every rank that is blocked in a call.
    pub waiting: RankSet,
}

/// The ranks, and the form of the verb that agrees with them.
fn subject(ranks: &RankSet, one: &str, many: &str) -> String {
    format!("{ranks} {}", if ranks.len() == 1 { one } else { many })
}

impl Side {
    /// Such as "all_reduce 86" or "receive from rank 2".
    pub fn name(&self) -> String {
        let Call {
            operation,
            number,
            peer,
            tag,
            ..
        } = &self.call;
        let tag = tag
            .filter(|&tag| tag > 0)
            .map(|tag| format!(" with tag {tag}"));
        let peer = peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}"));
        match operation {
            Operation::Send => format!("send to {peer}{}", tag.unwrap_or_default()),
            Operation::Receive => format!("receive from {peer}{}", tag.unwrap_or_default()),
            _ => format!("{operation} {number}"),
        }
    }

    /// What follows a '#' only keeps names apart.
    fn short_group(&self) -> &str {
        self.group.split('#').next().unwrap_or_default()
    }

    /// Such as "broadcast (root 0, 16 bytes, float32)".
    fn signature(&self) -> String {
        let root = self.call.peer.map(|root| format!("root {root}"));
        let bytes = self.call.bytes.map(|bytes| format!("{bytes} bytes"));
        let known: Vec<_> = [root, bytes, self.call.datatype.clone()]
            .into_iter()
            .flatten()
            .collect();
        match known.is_empty() {
            true => self.call.operation.to_string(),
            false => format!("{} ({})", self.call.operation, known.join(", ")),
        }
    }
}

impl Finding {
    /// One line, with control characters spelt out. `line` says where a rank is now, such as
    /// "train.py:27 in load", and is asked for only a few.
    pub fn summary(&self, line: impl Fn(u32) -> Option<String>) -> String {
        let at = |place: Option<String>| place.map(|it| format!(" at {it}")).unwrap_or_default();
        let now = |ranks: &RankSet| line(ranks.iter().next()?);
        // A rank that has left its call is no longer at that call's line.
        let site = |side: &Side| {
            let is_there = side.call.state == CallState::Blocked;
            at((side.call.site.clone()).or_else(|| is_there.then(|| now(&side.ranks))?))
        };
        let Some(first) = self.sides.first() else {
            return String::new();
        };
        let waits = |side: &Side| {
            format!(
                "{} in {}",
                subject(&side.ranks, "waits", "wait"),
                side.name()
            )
        };
        let mut summary = match self.kind {
            Kind::Absent => self.absence(waits(first), now(&self.ranks)),
            Kind::Mismatch => {
                let sides = self.list(|side| {
                    format!("{} called {}{}", side.ranks, side.signature(), site(side))
                });
                let has_ended = |side: &Side| side.call.operation == Operation::Finalize;
                let hint = match self.sides.iter().any(has_ended) {
                    true => "; uneven input ends one rank's loop early in this way",
                    false => "",
                };
                format!(
                    "collective {} of group {} differs: {sides}{hint}",
                    first.call.number,
                    first.short_group()
                )
            }
            Kind::Deadlock => {
                let sides = self.list(|side| {
                    format!(
                        "{} of group {}{}",
                        waits(side),
                        side.short_group(),
                        site(side)
                    )
                });
                format!("the waits form a cycle: {sides}")
            }
            Kind::Engine => format!(
                "{}{}, and no rank is missing from it: look at the engine or the network",
                waits(first),
                site(first)
            ),
        };
        let doubts: Vec<_> = self.doubts.iter().map(|doubt| doubt.to_string()).collect();
        if !doubts.is_empty() {
            summary += &format!(" (not proven: {})", doubts.join(", "));
        }
        text::one_line(&summary)
    }

    fn absence(&self, waits: String, line: Option<String>) -> String {
        let (first, ranks) = (&self.sides[0], &self.ranks);
        let is_named = !first.call.operation.is_collective()
            && first.call.peer.map(RankSet::of).as_ref() == Some(ranks);
        let mut summary = if is_named {
            waits
        } else {
            format!("{waits} for {ranks}")
        };
        match (line, ranks.iter().next()) {
            _ if self.finished == *ranks && ranks.len() == 1 => summary += ", which has finished",
            _ if self.finished == *ranks => summary += ", which have finished",
            (Some(line), _) if ranks.len() == 1 => summary += &format!(", at {line}"),
            (Some(line), Some(rank)) => summary += &format!(", with rank {rank} at {line}"),
            _ => {}
        }
        match self.waiting.without(&first.ranks).len() {
            0 => summary,
            1 => summary + "; 1 more rank waits",
            more => format!("{summary}; {more} more ranks wait"),
        }
    }

    fn list(&self, describe: impl Fn(&Side) -> String) -> String {
        let mut shown: Vec<_> = self.sides.iter().take(SIDES_SHOWN).map(describe).collect();
        if self.sides.len() > SIDES_SHOWN {
            shown.push(format!("and {} more", self.sides.len() - SIDES_SHOWN));
        }
        shown.join("; ")
    }
}
