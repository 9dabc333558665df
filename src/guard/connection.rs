//! The job's lifeline, with the rendezvous that finds the other ranks' cards for it.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};

use super::lane::Lane;
use super::options::Rendezvous;
use crate::lifeline::{Card, Directory, Lifeline, Replicas};
use crate::os::poll::Waker;
use crate::{Error, Result, Status};

#[derive(Clone)]
pub enum Meeting {
    Callbacks(Arc<dyn Rendezvous>),
    Directory(Arc<Directory>),
}

enum Finding {
    Card(Card),
    LookupFailed(Error),
    CannotPublish(Error),
}

pub struct Connection {
    pub lifeline: Option<Lifeline>,
    /// Why there is no lifeline, or why it is not whole.
    pub trouble: Option<Error>,
    /// Every use of the rendezvous, which may block, goes through this lane.
    pub scout: Lane,
    /// Dropping it may run the user's release function, so it is handed back, not dropped.
    meeting: Option<Meeting>,
    findings: (Sender<Finding>, Receiver<Finding>),
    wanted: Vec<u32>,
    waker: Weak<Waker>,
}

impl Connection {
    pub fn new(waker: &Arc<Waker>) -> Self {
        let scout = Lane::new("unhang-lookup", waker);
        Self {
            lifeline: None,
            trouble: None,
            scout,
            meeting: None,
            findings: channel(),
            wanted: Vec::new(),
            waker: Arc::downgrade(waker),
        }
    }

    /// Takes a new lifeline, and hands back the last one's rendezvous.
    #[must_use]
    pub fn open(&mut self, lifeline: Lifeline, meeting: Meeting) -> Option<Meeting> {
        self.findings = channel();
        if let Meeting::Directory(directory) = meeting.clone() {
            let (card, findings) = (lifeline.card().clone(), self.findings.0.clone());
            self.scout.push(move || {
                // Whoever published this rank before may be alive, and that would be a conflict.
                let earlier = directory
                    .lookup(card.rank)
                    .and_then(|text| Card::parse(text.as_bytes()));
                let refusal = directory.publish(card.rank, &card.to_text()).err();
                let _ = refusal
                    .map(Finding::CannotPublish)
                    .or(earlier.map(Finding::Card))
                    .map(|found| findings.send(found));
            });
        }
        (self.lifeline, self.trouble) = (Some(lifeline), None);
        self.meeting.replace(meeting)
    }

    #[must_use]
    pub fn take_meeting(&mut self) -> Option<Meeting> {
        self.meeting.take()
    }

    pub fn send(&mut self, board: &mut Replicas) {
        if let Some(lifeline) = &mut self.lifeline {
            lifeline.send(board);
        }
    }

    /// Takes this rank's card out of the directory.
    pub fn withdraw(&self) {
        if let (Some(Meeting::Directory(directory)), Some(lifeline)) =
            (&self.meeting, &self.lifeline)
        {
            let (directory, card) = (Arc::clone(directory), lifeline.card().clone());
            self.scout
                .push(move || directory.withdraw(card.rank, &card.to_text()));
        }
    }

    pub fn want(&mut self, ranks: Vec<u32>) {
        self.wanted.retain(|rank| !ranks.contains(rank));
        self.wanted.extend(ranks);
    }

    /// Starts the lookups that are wanted, unless the last ones are still running.
    pub fn look_up(&mut self) {
        let Some(meeting) = self
            .meeting
            .clone()
            .filter(|_| !self.wanted.is_empty() && self.scout.is_idle())
        else {
            return;
        };
        let (ranks, findings, waker) = (
            std::mem::take(&mut self.wanted),
            self.findings.0.clone(),
            self.waker.clone(),
        );
        self.scout.push(move || {
            for rank in ranks {
                let text = match &meeting {
                    Meeting::Callbacks(rendezvous) => rendezvous.lookup(rank),
                    Meeting::Directory(directory) => Ok(directory.lookup(rank)),
                };
                let found = match text {
                    Ok(text) => text
                        .and_then(|text| Card::parse(text.as_bytes()))
                        .map(Finding::Card),
                    // Only the text is kept, as the user's exception must not be dropped under the lock.
                    Err(why) => Some(Finding::LookupFailed(Error::new(
                        Status::Unavailable,
                        format!("a lookup failed: {why}"),
                    ))),
                };
                if found.is_some_and(|found| findings.send(found).is_ok()) {
                    waker.upgrade().inspect(|waker| waker.wake());
                }
            }
        });
    }

    /// Passes on what the lookups found. An error means that there can be no lifeline.
    pub fn take_findings(&mut self) -> Result<()> {
        for found in self.findings.1.try_iter() {
            match (found, &mut self.lifeline) {
                (Finding::Card(card), Some(lifeline)) => lifeline.learn(card),
                (Finding::LookupFailed(why), Some(_)) => self.trouble = Some(why),
                (Finding::CannotPublish(why), Some(_)) => return Err(why),
                (_, None) => {}
            }
        }
        Ok(())
    }
}
