//! The lifeline from its opening to its last goodbye, with the rendezvous that finds cards for it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use super::executor::Executor;
use crate::guard::config::Rendezvous;
use crate::lifeline::{Card, Directory, Lifeline, News, Replicas};
use crate::os::poll::Poll;
use crate::os::wakeup;
use crate::{Deadline, Error, Result, Status};

const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Meeting {
    Callbacks(Arc<dyn Rendezvous>),
    Directory(Arc<Directory>),
}

enum Reply {
    Card(Card),
    LookupFailed(Error),
    CannotPublish(Error),
}

pub struct Connection {
    lifeline: Option<Lifeline>,
    /// Why there is no lifeline, or why it is not whole.
    trouble: Option<Error>,
    /// When to close the lifeline, whether or not each goodbye has been taken.
    leave_by: Deadline,
    /// Every use of the rendezvous, which may block, goes through it.
    executor: Executor,
    /// Dropping it may run the user's release function, so it is handed back, not dropped.
    meeting: Option<Meeting>,
    replies: (Sender<Reply>, Receiver<Reply>),
    wanted: Vec<u32>,
}

impl Connection {
    pub fn new() -> Self {
        Self {
            lifeline: None,
            trouble: None,
            leave_by: Deadline::Never,
            executor: Executor::new("unhang-lookup"),
            meeting: None,
            replies: channel(),
            wanted: Vec::new(),
        }
    }

    /// Takes a new lifeline, and hands back the last one's rendezvous.
    #[must_use]
    pub fn open(&mut self, lifeline: Lifeline, meeting: Meeting) -> Option<Meeting> {
        self.replies = channel();
        if let Meeting::Directory(directory) = meeting.clone() {
            let (card, replies) = (lifeline.card().clone(), self.replies.0.clone());
            self.executor.push(move || {
                // Whoever published this rank before may be alive, and that would be a conflict.
                let earlier = directory
                    .lookup(card.rank)
                    .and_then(|text| Card::parse(text.as_bytes()));
                let refusal = directory.publish(card.rank, &card.to_text()).err();
                let reply = refusal
                    .map(Reply::CannotPublish)
                    .or(earlier.map(Reply::Card));
                let _ = reply.map(|reply| replies.send(reply));
            });
        }
        (self.lifeline, self.trouble) = (Some(lifeline), None);
        self.meeting.replace(meeting)
    }

    pub fn is_open(&self) -> bool {
        self.lifeline.is_some()
    }

    pub fn with_lifeline(&mut self, body: impl FnOnce(&mut Lifeline)) {
        self.lifeline.as_mut().map(body);
    }

    pub fn lifeline(&mut self) -> Option<&mut Lifeline> {
        self.lifeline.as_mut()
    }

    pub fn executor(&self) -> &Executor {
        &self.executor
    }

    pub fn trouble(&self) -> Option<&Error> {
        self.trouble.as_ref()
    }

    /// What may keep other ranks from joining.
    pub fn advice(&self) -> String {
        const NETWORK: &str = "UNHANG_SECRET, UNHANG_INTERFACE, UNHANG_PORTS and the firewall";
        match (&self.trouble, &self.meeting) {
            (Some(trouble), _) => trouble.to_string(),
            (None, Some(Meeting::Directory(_))) => format!(
                "check that all ranks share one rendezvous directory (UNHANG_RENDEZVOUS) and one UNHANG_JOB_ID, then {NETWORK}"
            ),
            _ => {
                format!("check that every rank has a guard and the same rendezvous, then {NETWORK}")
            }
        }
    }

    /// A neighbour whose host does not answer, and that host.
    pub fn unreachable(&self) -> Option<(u32, String)> {
        let card = self.lifeline.as_ref()?.unreachable()?;
        Some((card.rank, card.host.clone()))
    }

    /// Starts to say goodbye. The lifeline is closed soon after.
    pub fn leave(&mut self, trouble: Option<Error>) {
        self.trouble = trouble.or(self.trouble.take());
        if self.is_open() && self.leave_by == Deadline::Never {
            self.with_lifeline(Lifeline::leave);
            self.leave_by = Deadline::after(GOODBYE_PATIENCE);
            self.withdraw();
        }
    }

    #[must_use]
    pub fn take_meeting(&mut self) -> Option<Meeting> {
        self.meeting.take()
    }

    /// Takes this rank's card out of the directory.
    pub fn withdraw(&self) {
        if let (Some(Meeting::Directory(directory)), Some(lifeline)) =
            (&self.meeting, &self.lifeline)
        {
            let (directory, card) = (Arc::clone(directory), lifeline.card().clone());
            self.executor
                .push(move || directory.withdraw(card.rank, &card.to_text()));
        }
    }

    /// Reads what has come. An error means that there can be no lifeline.
    pub fn advance(&mut self, poll: &Poll, replicas: &mut Replicas) -> (Vec<News>, Result<()>) {
        let Some(lifeline) = &mut self.lifeline else {
            return (Vec::new(), Ok(()));
        };
        let mut refusal = None;
        for reply in self.replies.1.try_iter() {
            match reply {
                Reply::Card(card) => lifeline.learn(card),
                Reply::LookupFailed(why) => self.trouble = Some(why),
                Reply::CannotPublish(why) => refusal = Some(why),
            }
        }
        let news = lifeline.advance(poll, replicas);
        if self.leave_by == Deadline::Never {
            let conflict = replicas.own().conflict().map(Error::invalid);
            return (news, refusal.or(conflict).map_or(Ok(()), Err));
        }
        if lifeline.has_left() || self.leave_by.has_passed() {
            (self.lifeline, self.leave_by) = (None, Deadline::Never);
        }
        // After its goodbye a rank judges nobody.
        (Vec::new(), Ok(()))
    }

    /// Adds the descriptors to wait for, and gives the time by which to call `advance` anyway.
    pub fn watch(&self, poll: &mut Poll) -> Deadline {
        let due = self
            .lifeline
            .as_ref()
            .and_then(|lifeline| lifeline.watch(poll));
        due.map_or(Deadline::Never, Deadline::At).min(self.leave_by)
    }

    /// Looks these ranks' cards up, and those that were wanted while the last lookups ran.
    pub fn look_up(&mut self, ranks: Vec<u32>) {
        self.wanted.retain(|rank| !ranks.contains(rank));
        self.wanted.extend(ranks);
        let is_of_use =
            self.is_open() && self.leave_by == Deadline::Never && !self.wanted.is_empty();
        let Some(meeting) = self
            .meeting
            .clone()
            .filter(|_| is_of_use && self.executor.is_idle())
        else {
            return;
        };
        let (ranks, replies) = (std::mem::take(&mut self.wanted), self.replies.0.clone());
        self.executor.push(move || {
            for rank in ranks {
                let text = match &meeting {
                    Meeting::Callbacks(rendezvous) => rendezvous.lookup(rank),
                    Meeting::Directory(directory) => Ok(directory.lookup(rank)),
                };
                let reply = match text {
                    Ok(text) => text
                        .and_then(|text| Card::parse(text.as_bytes()))
                        .map(Reply::Card),
                    // Only the text is kept, as the user's exception must not be dropped under the lock.
                    Err(why) => Some(Reply::LookupFailed(Error::new(
                        Status::Unavailable,
                        format!("a lookup failed: {why}"),
                    ))),
                };
                if reply.is_some_and(|reply| replies.send(reply).is_ok()) {
                    wakeup::wake();
                }
            }
        });
    }
}
