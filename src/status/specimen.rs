//! A real rank's answer, for a benchmark's simulated ranks to give as their own.

use super::address::Address;
use super::client::Process;
use super::protocol::{self, QUERY_PATIENCE, Question, Request};
use crate::Deadline;
use crate::diagnose::Item;

/// The items of one rank.
#[derive(Clone)]
pub struct Specimen(Vec<Item>);

impl Specimen {
    /// `None` unless that process is a rank, and answers.
    pub fn of(pid: u32) -> Option<Self> {
        let address = Address::all().ok()?.into_iter().find(|it| it.pid == pid)?;
        let call = Process::at(address)?.call(Request::Process(Question::Stacks));
        let reply = call.ok()?.reply(Deadline::after(QUERY_PATIENCE * 5)).ok()?;
        let items = reply.items.iter().map(|it| Item::from_bytes(&it.0));
        items.collect::<Option<_>>().map(Self)
    }

    /// What a rank on that host sends over the lifeline. An empty question asks for the stacks.
    pub fn answer(&self, question: &[u8], host: &str) -> Vec<Vec<u8>> {
        let wants_stacks =
            protocol::decode(question).is_none_or(|it: Question| it == Question::Stacks);
        let sent = |item: &Item| match item {
            Item::Host(_) => Some(Item::Host(host.to_owned()).to_bytes()),
            Item::Progress(_) | Item::Idle(_) => Some(item.to_bytes()),
            _ => wants_stacks.then(|| item.to_bytes()),
        };
        self.0.iter().filter_map(sent).collect()
    }
}
