//! A rank at the other end of a connection, and what it has yet to be told.

use std::time::{Duration, Instant};

use super::card::Card;
use super::frame::Frame;
use super::link::Link;
use super::replica::{ALL_TOPICS, Replica, Topic, Topics};
use super::suspect::Knock;
use crate::os::poll::Poll;

/// News that follows other news waits this long, and a microsecond more for each byte, so that a
/// thousand ranks' answers travel as one frame.
const BATCHING: Duration = Duration::from_millis(5);

const URGENT_TOPICS: Topics = Topic::Conflict.bit() | Topic::Cause.bit();

pub struct Neighbour {
    pub link: Link,
    pub card: Card,
    /// Until it has, it may not count us as its neighbour, and owes us no goodbye.
    pub has_spoken: bool,
    /// Whether its port is known to answer from here.
    pub has_answered: bool,
    pub owed: Topics,
    first_knock: Option<Knock>,
    quiet_until: Instant,
    said_goodbye: bool,
}

impl Neighbour {
    /// A rank that we called.
    pub fn parent(mut link: Link, card: Card) -> Self {
        link.queue(&Frame::Confirm);
        link.flush();
        Self::new(link, card, None)
    }

    /// A rank that called us.
    pub fn child(link: Link, card: Card) -> Self {
        let knock = Knock::new((link.peer.ip(), card.port).into());
        Self::new(link, card, Some(knock))
    }

    fn new(link: Link, card: Card, first_knock: Option<Knock>) -> Self {
        let is_child = first_knock.is_some();
        let quiet_until = link.opened;
        Self {
            link,
            card,
            has_spoken: is_child,
            has_answered: !is_child,
            owed: ALL_TOPICS,
            first_knock,
            quiet_until,
            said_goodbye: false,
        }
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.link.watch(poll);
        self.first_knock.iter().for_each(|knock| knock.watch(poll));
    }

    pub fn wake_at(&self) -> Option<Instant> {
        let batch = (self.owed != 0 && self.link.backlog() == 0 && !self.said_goodbye)
            .then_some(self.quiet_until);
        self.first_knock
            .iter()
            .map(Knock::wake_at)
            .chain(batch)
            .min()
    }

    pub fn check_knock(&mut self, now: Instant) {
        if let Some(outcome) = self
            .first_knock
            .as_mut()
            .and_then(|knock| knock.outcome(now))
        {
            self.has_answered = outcome.is_ok();
            self.first_knock = None;
        }
    }

    pub fn hurry(&mut self) {
        self.quiet_until = self.link.opened;
    }

    /// Sends what it is owed. A neighbour that does not read gets only the latest, when it does.
    pub fn update(&mut self, board: &Replica, now: Instant, is_leaving: bool) {
        self.link.flush();
        let is_due = self.owed != 0
            && self.link.backlog() == 0
            && (self.owed & URGENT_TOPICS != 0 || now >= self.quiet_until);
        if (is_due || is_leaving) && !self.said_goodbye {
            board
                .facts(std::mem::take(&mut self.owed))
                .into_iter()
                .for_each(|fact| self.link.queue(&Frame::Fact(fact)));
            if is_leaving {
                self.link.queue(&Frame::Goodbye);
                self.said_goodbye = true;
            }
            self.quiet_until = now + BATCHING + Duration::from_micros(self.link.backlog() as u64);
            self.link.flush();
        }
    }
}
