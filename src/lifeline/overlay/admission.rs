//! Decides whether a caller that has proved itself belongs to this run of this job.

use crate::lifeline::replica::{GENERATION_REACH, Replicas};
use crate::lifeline::transport::Admission;
use crate::lifeline::wire::{Card, Introduction, Purpose, Secret};

const NEIGHBOUR_LIMIT: usize = 127;

pub struct Callee<'a> {
    pub me: &'a Card,
    pub run: Option<Secret>,
    pub neighbours: usize,
    pub replicas: &'a Replicas,
}

impl Callee<'_> {
    pub fn judge(&self, caller: &Introduction) -> Admission {
        let (me, card) = (self.me, &caller.card);
        let is_same_run = self.run.is_some() && self.run == caller.run;
        // Ranks that regroup between guards bring different ids, until they have attached.
        let is_other_run = caller.is_rejoining && self.run.and(caller.run).is_some();
        let distance = card.generation.abs_diff(me.generation);
        if (!is_same_run && (caller.needs_same_run || is_other_run || distance > 0))
            || (distance > 0) != (caller.purpose == Purpose::Bridge)
            || distance > GENERATION_REACH
            || self.replicas.has_left(card)
        {
            return Admission::Busy;
        }
        let own = self.replicas.own();
        let is_newcomer = !caller.is_rejoining && !is_same_run && caller.purpose == Purpose::Attach;
        let conflict = if card.world_size != me.world_size {
            Some(format!(
                "the ranks disagree on the world size: rank {} on {} says {}, and rank {} on {} says {}; give every rank the same",
                me.rank, me.host, me.world_size, card.rank, card.host, card.world_size
            ))
        } else {
            (card.rank == me.rank || (is_newcomer && own.joined().contains(card.rank)))
                .then(|| two_claims(card))
        };
        // A job that is ending says nothing: the caller is of the next run, and will find its own cards.
        match (conflict, caller.purpose) {
            (Some(why), Purpose::Attach) if !own.is_ending() => Admission::Refuse(why),
            (Some(_), _) => Admission::Busy,
            (None, Purpose::Attach) if card.rank < me.rank => Admission::Busy,
            (None, _) if self.neighbours >= NEIGHBOUR_LIMIT => Admission::Busy,
            (None, _) => Admission::Welcome,
        }
    }
}

pub fn two_claims(second: &Card) -> String {
    format!(
        "two processes claim to be rank {} (one is on {}); give each its own rank, and each job its own UNHANG_RENDEZVOUS or UNHANG_JOB_ID",
        second.rank, second.host
    )
}
