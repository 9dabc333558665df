//! The rendezvous of ranks that cannot count on each other to have a guard: MPI's name service.
//!
//! It makes no collective and sends no message. The lifeline's thread says which cards it wants, and
//! the thread that may call MPI fetches them.

use std::collections::{BTreeMap, BTreeSet};

use super::engine::{Caller, NAME_CAPACITY};
use crate::guard::Rendezvous;
use crate::lifeline::CARD_CAPACITY;
use crate::os::monitor::Monitor;
use crate::{Error, Result, env};

/// A card is longer than a name's text may be, and has blanks. So it travels in parts, each a mark
/// and then hexadecimal digits.
const PART: usize = (NAME_CAPACITY - 16) / 2;
const MORE: char = 'm';
const LAST: char = 'z';

#[derive(Default)]
struct Cards {
    wanted: BTreeSet<u32>,
    found: BTreeMap<u32, String>,
    published: Vec<(String, String)>,
}

pub struct Names {
    caller: Caller,
    rank: u32,
    /// Jobs may share one name server.
    job: String,
    cards: Monitor<Cards>,
}

impl Names {
    pub fn new(caller: Caller, rank: u32) -> Self {
        let job = env::variable("UNHANG_JOB_ID").or_else(|| env::variable("PMIX_NAMESPACE"));
        let job = job.unwrap_or_default();
        let plain = job.chars().rev().filter(char::is_ascii_alphanumeric);
        Self {
            caller,
            rank,
            job: plain.take(32).collect(),
            cards: Monitor::default(),
        }
    }

    fn name(&self, rank: u32, part: usize) -> String {
        format!("unhang-{}-{rank}-{part}", self.job)
    }

    /// Fetches the cards that are wanted, if this thread may.
    pub fn serve(&self) {
        if self.caller.get().is_some() {
            let wanted = std::mem::take(&mut self.cards.lock().wanted);
            let found = wanted.into_iter();
            let found: Vec<_> = (found.filter_map(|it| Some((it, self.fetch(it)?)))).collect();
            self.cards.lock().found.extend(found);
        }
    }

    fn fetch(&self, rank: u32) -> Option<String> {
        let mut card = Vec::new();
        for part in 0..CARD_CAPACITY.div_ceil(PART) {
            let text = self.caller.get()?.lookup(&self.name(rank, part))?;
            for at in (1..text.len()).step_by(2) {
                card.push(u8::from_str_radix(text.get(at..at + 2)?, 16).ok()?);
            }
            if text.starts_with(LAST) {
                break;
            }
        }
        String::from_utf8(card).ok()
    }

    /// A name server may outlive the job.
    pub fn withdraw(&self) {
        let published = std::mem::take(&mut self.cards.lock().published);
        if let Some(engine) = self.caller.get() {
            (published.iter()).for_each(|(name, text)| engine.unpublish(name, text));
        }
    }
}

impl Rendezvous for Names {
    fn publish(&self, card: &str) -> Result<()> {
        let Some(engine) = self.caller.get() else {
            return Ok(());
        };
        // The first part goes last, so that whoever finds it finds the rest.
        let mut mark = LAST;
        for (part, bytes) in card.as_bytes().chunks(PART).enumerate().rev() {
            let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            let (name, text) = (self.name(self.rank, part), format!("{mark}{digits}"));
            engine.publish(&name, &text).map_err(|why| {
                Error::failed(format!(
                    "{why}; set UNHANG_RENDEZVOUS to a directory that all ranks share"
                ))
            })?;
            self.cards.lock().published.push((name, text));
            mark = MORE;
        }
        Ok(())
    }

    fn lookup(&self, rank: u32) -> Result<Option<String>> {
        let mut cards = self.cards.lock();
        let card = cards.found.get(&rank).cloned();
        cards.wanted.extend(card.is_none().then_some(rank));
        Ok(card)
    }
}
