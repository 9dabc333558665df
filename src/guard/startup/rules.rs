//! The decisions of start-up, as pure functions: what a note means, and how long a rank stays.

use std::time::Duration;

use super::board::{Note, Tally};
use super::place::{Host, Place};
use crate::guard::config::Limits;

/// How long a rank stays for one that waits, and has not read the note.
pub const HEARING: Duration = Duration::from_secs(5);
/// Ranks that have come as far as each other are about this far apart.
pub const SKEW: Duration = Duration::from_secs(1);
/// torchrun's store is there before the ranks are, so they have no reason to wait for it.
const AGENT_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ignore,
    Say,
    End,
}

/// What this rank knows of a note's age.
#[derive(Clone, Copy, Debug)]
pub struct Age {
    /// Whether a failed rank has shown signs of life during this rank's wait.
    pub is_live: bool,
    /// When this rank started, by its own clock.
    pub started_us: u64,
}

fn ends(is_final: bool, limits: &Limits) -> bool {
    limits.ends_at_startup.unwrap_or(is_final)
}

/// Clocks differ, so they never end a rank.
pub fn verdict(note: &Note, age: Age, place: &Place, limits: &Limits) -> Verdict {
    let may_be_stale = place.host == Host::FirstAgent && !age.is_live;
    match may_be_stale {
        _ if note.rank == place.rank || note.rank >= place.world_size => Verdict::Ignore,
        true if note.time_us < age.started_us => Verdict::Ignore,
        false if ends(note.is_final, limits) => Verdict::End,
        _ => Verdict::Say,
    }
}

/// How long a rank that is to end stays, so that the others hear why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stay {
    /// For a store to come.
    pub for_store: Duration,
    /// For ranks that do not wait yet.
    pub for_latecomers: Duration,
}

impl Stay {
    pub fn of_failed_rank(may_make_group: bool, place: &Place, limits: &Limits) -> Self {
        let limit = if may_make_group {
            limits.startup_notice
        } else {
            Duration::ZERO
        };
        match place.host {
            // Its exit has the launcher end the others, maybe before they have read the note.
            Host::Rank0 => Self {
                for_store: limit,
                for_latecomers: if place.is_final {
                    limit
                } else {
                    limit.min(SKEW)
                },
            },
            // torchrun shows the error itself, and ends the rest.
            Host::OnlyAgent => Self::at_agent(limit.min(SKEW)),
            Host::FirstAgent if place.is_final => Self::at_agent(limit),
            Host::FirstAgent => Self::at_agent(limit.min(SKEW)),
        }
    }

    pub fn of_follower(place: &Place, limits: &Limits) -> Self {
        let is_needed = match place.host {
            Host::Rank0 => place.rank == 0,
            Host::OnlyAgent => false,
            // Its exit would have its torchrun end the rank that failed, or the store.
            Host::FirstAgent => true,
        };
        Self::at_agent(if is_needed {
            limits.startup_notice
        } else {
            SKEW
        })
    }

    fn at_agent(for_latecomers: Duration) -> Self {
        Self {
            for_store: Duration::ZERO,
            for_latecomers,
        }
    }

    /// For a rank that began to stay `stayed` ago, and has had the store for `shown`.
    pub fn is_over(
        &self,
        tally: Tally,
        world_size: u32,
        stayed: Duration,
        shown: Duration,
    ) -> bool {
        let all_know = tally.heard.saturating_add(tally.failed) >= world_size.into();
        let waiters_know = tally.heard >= tally.arrived || shown >= HEARING;
        let had_time = stayed >= self.for_latecomers && shown >= self.for_latecomers.min(SKEW);
        (all_know && tally.heard >= tally.arrived) || (waiters_know && had_time)
    }

    /// No stay is longer than this.
    pub fn limit(&self) -> Duration {
        (self.for_store.max(self.for_latecomers)).saturating_add(2 * HEARING)
    }
}

/// How long a rank waits before it says for whom. The engine gives up after `timeout`.
pub fn patience(has_store: bool, timeout: Duration, place: &Place, limits: &Limits) -> Duration {
    let patience = limits.absence_report.min(timeout / 2);
    match place.host {
        Host::OnlyAgent | Host::FirstAgent if !has_store => patience.min(AGENT_PATIENCE),
        // So that rank 0 speaks, if it is among them.
        _ if has_store && place.rank != 0 => patience.saturating_add(patience.min(SKEW)),
        _ => patience,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(host: Host) -> Place {
        Place {
            master: ("master".into(), 1),
            rank: 0,
            world_size: 4,
            host,
            job: String::new(),
            attempt: 0,
            is_final: true,
        }
    }

    #[test]
    fn a_note_of_an_earlier_attempt_ends_nobody_whatever_the_clocks_say() {
        let limits = Limits {
            ends_at_startup: Some(true),
            ..Limits::default()
        };
        for (time_us, is_live, expected) in [
            (5, false, Verdict::Ignore),
            (15, false, Verdict::Say),
            (5, true, Verdict::End),
        ] {
            let note = Note {
                rank: 3,
                time_us,
                is_final: true,
                ..Note::default()
            };
            let age = Age {
                is_live,
                started_us: 10,
            };
            assert_eq!(
                verdict(&note, age, &place(Host::FirstAgent), &limits),
                expected
            );
        }
    }

    #[test]
    fn under_several_torchruns_no_follower_leaves_before_the_latecomers_have_heard() {
        let (limits, mut place) = (Limits::default(), place(Host::FirstAgent));
        place.rank = 3;
        let stay = Stay::of_follower(&place, &limits);
        assert_eq!(stay.for_latecomers, limits.startup_notice);
    }

    #[test]
    fn a_stay_ends_once_those_who_wait_have_heard_and_latecomers_had_their_time() {
        let seconds = Duration::from_secs;
        let is_over = |may_make_group, host, (arrived, heard), stayed| {
            let stay = Stay::of_failed_rank(may_make_group, &place(host), &Limits::default());
            let tally = Tally {
                arrived,
                heard,
                failed: 1,
            };
            stay.is_over(tally, 4, seconds(stayed), seconds(stayed))
        };
        assert!(is_over(false, Host::FirstAgent, (0, 0), 0));
        assert!(!is_over(false, Host::OnlyAgent, (1, 0), 4));
        assert!(is_over(false, Host::OnlyAgent, (1, 0), 5));
        assert!(is_over(true, Host::OnlyAgent, (0, 0), 1));
        assert!(!is_over(true, Host::FirstAgent, (2, 2), 29));
        assert!(is_over(true, Host::FirstAgent, (2, 2), 30));
        assert!(is_over(true, Host::FirstAgent, (3, 3), 0));
    }
}
