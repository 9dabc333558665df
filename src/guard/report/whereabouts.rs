//! Where all ranks are, on one line, however many they are.

use std::collections::BTreeMap;

use super::cause::counts;
use crate::lifeline::{Position, RankSet, Replica};

const GROUPS_SHOWN: usize = 8;
const STACKS_SHOWN: usize = 4;

/// Groups of ranks that are in one place, the odd ones out first, and whose stacks tell the most.
pub fn describe(answers: &BTreeMap<u32, Position>, replica: &Replica) -> (String, RankSet) {
    let mut places: BTreeMap<_, Vec<&Position>> = BTreeMap::new();
    for at in answers.values() {
        places
            .entry((at.step, at.collectives, &at.label, at.is_finished))
            .or_default()
            .push(at);
    }
    let mut groups: Vec<_> = places.into_values().collect();
    groups.sort_by_key(Vec::len);
    let left_out = groups
        .drain(groups.len().min(GROUPS_SHOWN).saturating_sub(1)..groups.len().saturating_sub(1))
        .flatten()
        .count();
    let largest = groups.last().into_iter();
    let telling = groups
        .iter()
        .take(STACKS_SHOWN - 1)
        .chain(largest)
        .map(|group| group[0].rank)
        .collect();

    let absent = replica.joined().without(&answers.keys().copied().collect());
    let absences = [
        (absent.without(replica.gone()), "no answer"),
        (absent.among(replica.gone()), "finished and gone"),
    ];
    let mut parts: Vec<_> = absences
        .iter()
        .filter(|(ranks, _)| !ranks.is_empty())
        .map(|(ranks, why)| format!("{ranks}: {why}"))
        .collect();
    parts.extend(groups.iter().map(|group| describe_group(group)));
    parts.extend((left_out > 0).then(|| format!("{left_out} more ranks in other places")));
    (parts.join("; "), telling)
}

fn describe_group(group: &[&Position]) -> String {
    let (first, ranks) = (
        group[0],
        group.iter().map(|at| at.rank).collect::<RankSet>(),
    );
    let host = if group.iter().all(|at| at.host == first.host) {
        format!(" on {}", crate::text::one_line(&first.host))
    } else {
        String::new()
    };
    let place = match first.label.as_str() {
        _ if first.is_finished => ", finished".into(),
        "" => String::new(),
        label => format!(", in {label:?}"),
    };
    format!(
        "{ranks}{host}: {}{place}",
        counts(first.step, first.collectives)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(world_size: u32, place: impl Fn(u32) -> (u64, &'static str)) -> String {
        let position = |rank| {
            let (step, label) = place(rank);
            Position {
                rank,
                host: format!("node{}", rank / 8),
                step,
                label: label.into(),
                ..Position::default()
            }
        };
        describe(
            &(0..world_size).map(|rank| (rank, position(rank))).collect(),
            &Replica::default(),
        )
        .0
    }

    #[test]
    fn the_odd_rank_comes_first() {
        let text = report(1024, |rank| {
            if rank == 511 {
                (899, "load batch")
            } else {
                (900, "")
            }
        });
        assert_eq!(
            text,
            r#"rank 511 on node63: step 899, in "load batch"; ranks 0-510, 512-1023: step 900"#
        );
    }

    #[test]
    fn thousands_of_ranks_in_many_places_fit_on_a_screen() {
        let text = report(16_384, |rank| ((rank % 500).into(), ""));
        assert!(text.len() < 1000, "{text}");
        assert!(text.ends_with("more ranks in other places"), "{text}");
    }
}
