//! Finds out what became of a neighbour whose connection broke with no goodbye.
//!
//! It knocks on the neighbour's port. Only a prompt refusal proves that the process is gone.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::card::Card;
use super::link::{Break, Link, keepalive_period};
use crate::os::poll::Poll;

/// A dying process may close its listener after the connection, so one answer proves nothing.
const CLEARED_AFTER: Duration = Duration::from_secs(2);
const KNOCK_PATIENCE: Duration = Duration::from_millis(1500);

/// A bare connection, which the peer's kernel answers even while its process is stopped.
pub struct Knock(Result<Link, Break>);

impl Knock {
    pub fn new(address: SocketAddr) -> Self {
        Self(Link::dial(address))
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.0.iter().for_each(|link| link.watch(poll));
    }

    pub fn wake_at(&self) -> Instant {
        self.0
            .as_ref()
            .map_or_else(|_| Instant::now(), |link| link.opened + KNOCK_PATIENCE)
    }

    pub fn outcome(&mut self, now: Instant) -> Option<Result<(), Break>> {
        match self
            .0
            .as_mut()
            .map_err(|why| *why)
            .and_then(Link::check_connected)
        {
            Ok(false) => (now >= self.wake_at()).then_some(Err(Break::Other)),
            outcome => Some(outcome.map(drop)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Alive,
    Lost,
    /// It ended during an outage, which may have swallowed its goodbye.
    EndedUnseen,
    /// The only finding after which the knocking goes on.
    Unreachable,
}

pub struct Suspect {
    pub card: Card,
    pub is_unreachable: bool,
    address: SocketAddr,
    broke: Instant,
    last_heard: Instant,
    /// A port that never answered may be behind a firewall that refuses everything.
    has_answered: bool,
    after_outage: bool,
    knock: Option<Knock>,
    next_knock: Instant,
}

impl Suspect {
    pub fn new(
        card: Card,
        link: &Link,
        how: Break,
        has_answered: bool,
        unreachable: Duration,
        now: Instant,
    ) -> Self {
        let silence = link.silence();
        let after_outage = match how {
            Break::Closed => false,
            Break::Reset => silence > keepalive_period(unreachable) * 3 / 2,
            Break::Refused | Break::Other => true,
        };
        let address = SocketAddr::new(link.peer.ip(), card.port);
        let last_heard = now
            .checked_sub(silence)
            .filter(|_| after_outage)
            .unwrap_or(now);
        let knock = Some(Knock::new(address));
        Self {
            card,
            is_unreachable: false,
            address,
            broke: now,
            last_heard,
            has_answered,
            after_outage,
            knock,
            next_knock: now,
        }
    }

    /// Whether it may be about to reconnect.
    pub fn may_return(&self) -> bool {
        !self.after_outage
    }

    pub fn watch(&self, poll: &mut Poll) {
        self.knock.iter().for_each(|knock| knock.watch(poll));
    }

    pub fn wake_at(&self) -> Instant {
        self.knock.as_ref().map_or(self.next_knock, Knock::wake_at)
    }

    pub fn advance(&mut self, now: Instant, unreachable: Duration) -> Option<Finding> {
        if self.knock.is_none() && now >= self.next_knock {
            self.knock = Some(Knock::new(self.address));
        }
        let outcome = self.knock.as_mut()?.outcome(now)?;
        let age = now - self.broke;
        self.knock = None;
        self.next_knock = now + (age / 2).clamp(Duration::from_millis(1), Duration::from_secs(1));
        match outcome {
            Ok(()) | Err(Break::Reset) => {
                self.has_answered = true;
                (age >= CLEARED_AFTER).then_some(Finding::Alive)
            }
            Err(Break::Refused) if self.after_outage => Some(Finding::EndedUnseen),
            Err(Break::Refused) => {
                (self.has_answered || age >= CLEARED_AFTER).then_some(Finding::Lost)
            }
            Err(_) => {
                self.after_outage |= age >= CLEARED_AFTER;
                let is_news = !self.is_unreachable && now - self.last_heard >= unreachable;
                self.is_unreachable |= is_news;
                is_news.then_some(Finding::Unreachable)
            }
        }
    }
}
