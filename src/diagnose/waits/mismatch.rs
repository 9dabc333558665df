//! Finds the places in a group's order where members made different calls. What either side does
//! not know is never a difference.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::view::View;
use super::{Finding, Kind};
use crate::calls::{Call, Doubt, Doubts, Membership, Operation};
use crate::lifeline::RankSet;

type Made<'a> = (Membership<'a>, &'a Call);

pub struct Mismatch<'a> {
    pub group: usize,
    pub number: u64,
    /// Some member has been in it all along.
    pub is_open: bool,
    /// Every member has entered it, and none is in it.
    pub is_past: bool,
    /// The smallest first.
    sides: Vec<Vec<Made<'a>>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Value<'a> {
    Number(u64),
    Text(&'a str),
}

/// What is compared, in this order. The type comes before the size that follows from it.
const FIELDS: [fn(&Call) -> Option<Value<'_>>; 4] = [
    |call| Some(Value::Number(call.operation as u64)),
    |call| call.peer.map(|root| Value::Number(root.into())),
    |call| call.datatype.as_deref().map(Value::Text),
    |call| call.bytes.map(Value::Number),
];

/// Every mismatch, each group's earliest first.
pub fn find<'a>(view: &View<'a>) -> Vec<Mismatch<'a>> {
    let mut found = Vec::new();
    for (index, group) in view.groups.iter().enumerate() {
        let mut places = BTreeMap::<u64, Vec<Made>>::new();
        for &member in group.said.iter().flatten() {
            for call in &member.progress.calls {
                if call.operation.is_collective() && call.operation != Operation::Other {
                    places.entry(call.number).or_default().push((member, call));
                }
            }
        }
        found.extend(places.into_iter().filter_map(|(number, made)| {
            let lasts = |&(member, call): &Made| call.is_open() && group.has_lasted(member, call);
            Some(Mismatch {
                sides: sides(&made)?,
                group: index,
                number,
                is_past: group.have_all_entered(number) && !made.iter().any(|it| it.1.is_open()),
                is_open: made.iter().any(lasts),
            })
        }));
    }
    found
}

fn sides<'a>(made: &[Made<'a>]) -> Option<Vec<Vec<Made<'a>>>> {
    let field = FIELDS.iter().find(|field| {
        let mut known = made.iter().filter_map(|(_, call)| field(call));
        known
            .next()
            .is_some_and(|first| known.any(|it| it != first))
    })?;
    let mut sides = BTreeMap::<_, Vec<_>>::new();
    for &(member, call) in made {
        if let Some(value) = field(call) {
            sides.entry(value).or_default().push((member, call));
        }
    }
    let mut sides: Vec<_> = sides.into_values().collect();
    sides.sort_by_key(|side| (side.len(), Reverse(side[0].0.rank)));
    Some(sides)
}

impl Mismatch<'_> {
    /// The doubts of the group's own members.
    pub fn doubts(&self, view: &View) -> Doubts {
        let group = &view.groups[self.group];
        let ranks = group.members.iter().map(|&rank| &view.ranks[rank as usize]);
        let mut doubts = ranks.map(|rank| rank.doubts).collect::<Doubts>() | group.doubts;
        if !group.have_all_entered(self.number) {
            doubts |= Doubt::NotAllEntered;
        }
        doubts
    }

    pub fn finding(&self, view: &View, doubts: Doubts) -> Finding {
        let group = &view.groups[self.group];
        let rank = |made: &Made| group.members[made.0.rank as usize];
        let sides = self.sides.iter();
        let sides =
            sides.map(|side| group.side(side.iter().map(rank).collect(), side[0].0, side[0].1));
        // With no largest side, nobody is known to be right.
        let odd = match &self.sides[..] {
            [odd @ .., largest] if odd.iter().all(|side| side.len() < largest.len()) => odd,
            all => all,
        };
        Finding {
            kind: Kind::Mismatch,
            ranks: odd.iter().flatten().map(rank).collect(),
            is_proven: doubts.is_empty(),
            doubts,
            sides: sides.collect(),
            finished: RankSet::default(),
            waiting: view.waiting(),
        }
    }
}
