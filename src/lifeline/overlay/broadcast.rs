//! Frames that go to every rank once, although detours make cycles and come late.
//!
//! Each is kept for a moment: to know it again, to send it down a new connection, and to send its
//! answers back the way that it first came.

use std::time::{Duration, Instant};

use super::neighbour::{LinkId, Neighbour, Role};
use crate::lifeline::wire::Frame;

const KEPT: Duration = Duration::from_secs(3);
/// It has no number, so a repeat is told from a new request by time alone.
const STACK_REQUEST_KEPT: Duration = Duration::from_millis(500);
const LIMIT: usize = 256;

struct Broadcast {
    frame: Frame,
    source: Option<LinkId>,
    until: Instant,
}

#[derive(Default)]
pub struct Broadcasts(Vec<Broadcast>);

fn offer(neighbour: &mut Neighbour, frame: &Frame) {
    match (neighbour.role, frame) {
        (Role::Parent | Role::Child, _) | (Role::Bridge, Frame::Query { .. }) => {
            neighbour.queue(frame)
        }
        _ => {}
    }
}

impl Broadcasts {
    /// Passes a frame on, and says whether it was new. With no `source` it is this rank's own.
    pub fn pass(
        &mut self,
        frame: &Frame,
        source: Option<LinkId>,
        neighbours: &mut [Neighbour],
        now: Instant,
    ) -> bool {
        self.0.retain(|kept| now < kept.until);
        // To forget one early would let it circle for ever.
        if self.0.len() >= LIMIT
            || (source.is_some() && self.0.iter().any(|kept| kept.frame == *frame))
        {
            return false;
        }
        let others = neighbours
            .iter_mut()
            .filter(|neighbour| Some(neighbour.id) != source);
        others.for_each(|neighbour| offer(neighbour, frame));
        let until = now
            + if matches!(frame, Frame::ShowStacks(_)) {
                STACK_REQUEST_KEPT
            } else {
                KEPT
            };
        self.0.push(Broadcast {
            frame: frame.clone(),
            source,
            until,
        });
        true
    }

    pub fn catch_up(&self, newcomer: &mut Neighbour, now: Instant) {
        // The first release does not know a repeat.
        if !newcomer.card.is_first_release() {
            self.0
                .iter()
                .filter(|kept| now < kept.until)
                .for_each(|kept| offer(newcomer, &kept.frame));
        }
    }

    pub fn source_of(&self, frame: &Frame) -> Option<LinkId> {
        self.0.iter().find(|kept| kept.frame == *frame)?.source
    }
}
