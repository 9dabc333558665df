//! Walks a native stack, even from only the two registers that the kernel tells of a sleeper.
//!
//! Code built with frame pointers needs a third. Unless a callee has saved it, the frame record is
//! searched for, and one is believed only if the walk from it reaches the stack's end. framehop
//! wants all three registers and whole sections, so this uses gimli directly.

use std::cmp::Ordering::{Equal, Greater};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::machine::{self, Call, FP, LINK, SP};
use super::rules::{Rule, Values};
use crate::inspect::bounds::DEEPEST;
use crate::inspect::elf::{Bytes, Modules};

/// How far above the stack pointer a frame record is searched for, and how many are tried.
const SEARCHED_BYTES: u64 = 256 * 1024;
const MOST_TRIES: usize = 16;

#[derive(Clone, Copy)]
pub struct Registers {
    /// Inside the instruction that the frame is at.
    address: u64,
    values: Values,
}

impl Registers {
    pub fn of_sleeper(pc: u64, sp: u64, is_in_call: bool) -> Self {
        let mut values = Values::default();
        values[SP] = Some(sp);
        let address = pc.saturating_sub(is_in_call.into());
        Self { address, values }
    }

    pub fn all(address: u64, values: [u64; 32]) -> Self {
        let values = values.map(Some);
        Self { address, values }
    }

    /// The caller's, for a thread that has just called an address at which there is no code.
    pub fn after_wild_call(mut self, stack: &Bytes) -> Option<Self> {
        let sp = self.values[SP]?;
        let saved = LINK.map_or_else(|| stack.get(sp), |link| self.values[link])?;
        self.values[SP] = Some(sp + if LINK.is_none() { 8 } else { 0 });
        self.address = machine::code_address(saved).checked_sub(1)?;
        Some(self)
    }
}

#[derive(Clone, Default)]
pub struct NativeStack {
    /// Innermost first: an address in each frame's instruction, and where the frame ends.
    pub frames: Vec<(u64, u64)>,
    pub is_whole: bool,
    /// The innermost frame that is the kernel's call of a signal's handler.
    pub first_signal: Option<usize>,
}

pub struct Unwinder<'a> {
    modules: &'a Modules,
    code: Bytes,
    rules: BTreeMap<u64, Option<Rc<Rule>>>,
    deepest: usize,
}

impl<'a> Unwinder<'a> {
    pub fn new(modules: &'a Modules) -> Self {
        Self {
            modules,
            code: Bytes::memory(),
            rules: BTreeMap::new(),
            deepest: DEEPEST,
        }
    }

    pub fn limited_to(self, deepest: usize) -> Self {
        Self { deepest, ..self }
    }

    /// The frames that lie wholly below the address `boundary`.
    pub fn unwind(&mut self, start: Registers, stack: &Bytes, boundary: u64) -> NativeStack {
        let (mut walk, stuck) = self.follow(start, stack, boundary);
        let Some((at, rule)) = stuck else {
            return walk;
        };
        let guesses = self.guesses(&at, &rule, stack);
        let mut rests = guesses
            .into_iter()
            .map(|it| self.follow(it, stack, boundary).0);
        if let Some(rest) = rests.find(|rest| rest.is_whole) {
            // A guess at a frame pointer walks that frame again, and one at a caller does not.
            if rest.frames.first().is_none_or(|it| it.0 == at.address) {
                walk.frames.pop();
            }
            walk.frames.extend(rest.frames);
            walk.is_whole = true;
        }
        walk
    }

    /// Also gives the last frame, if it is for want of a register that the walk ends there.
    fn follow(
        &mut self,
        mut at: Registers,
        stack: &Bytes,
        boundary: u64,
    ) -> (NativeStack, Option<(Registers, Rc<Rule>)>) {
        let mut walk = NativeStack::default();
        while walk.frames.len() < self.deepest {
            let floor = at.values[SP].unwrap_or(0);
            walk.frames.push((at.address, floor));
            let Some(rule) = self.rule(at.address) else {
                break;
            };
            walk.is_whole = rule.is_outermost();
            if walk.is_whole {
                break;
            }
            let Some((values, address)) = rule.caller(&at.values, stack) else {
                return (walk, Some((at, rule)));
            };
            // A signal's handler may have a stack of its own.
            let end = values[SP].unwrap_or(0);
            if end < floor && !rule.is_signal {
                break;
            }
            walk.frames.pop();
            if (floor..end).contains(&boundary) && !rule.is_signal {
                walk.is_whole = true;
                break;
            }
            if rule.is_signal {
                walk.first_signal.get_or_insert(walk.frames.len());
            }
            walk.frames.push((at.address, end));
            let address = address.saturating_sub((!rule.is_signal).into());
            at = Registers { address, values };
        }
        (walk, None)
    }

    fn rule(&mut self, address: u64) -> Option<Rc<Rule>> {
        let find = || Rule::find(&self.code, self.modules.at(address)?, address).map(Rc::new);
        self.rules.entry(address).or_insert_with(find).clone()
    }

    /// Where to go on from a frame that lacks a register, the likeliest first.
    fn guesses(&self, at: &Registers, rule: &Rule, stack: &Bytes) -> Vec<Registers> {
        let Some(sp) = at.values[SP].filter(|&sp| sp < 1 << 56) else {
            return Vec::new();
        };
        let return_address = |record: u64| stack.get(record + 8).map(machine::code_address);
        let call_at = |record: u64| {
            let address = return_address(record)?;
            let module = self.modules.at(address)?;
            // A signal's handler returns to code that has not called it.
            let is_signal =
                || Rule::find(&self.code, module, address - 1).is_some_and(|it| it.is_signal);
            machine::call_before(&self.code, address)
                .or_else(|| is_signal().then_some(Call::Indirect))
        };
        let with_fp = |record| {
            let mut guess = *at;
            guess.values[FP] = Some(record);
            guess
        };
        let words_from = |start: u64| (start..start + SEARCHED_BYTES).step_by(8);
        let readable_from =
            |start| words_from(start).take_while(|&it| return_address(it).is_some());

        // A function that keeps its return address in a register has no record. The next is its
        // caller's, which goes unnamed.
        if LINK.is_some() && rule.caller(&with_fp(sp).values, stack).is_none() {
            let callers = readable_from(sp).filter(|&it| call_at(it).is_some());
            let callers = callers.filter_map(|record| {
                let mut values = Values::default();
                values[FP] = stack.get(record);
                let address = return_address(record)? - 1;
                Some(Registers { address, values })
            });
            return callers.take(MOST_TRIES).collect();
        }
        // Locals may still hold the records of earlier calls, so the search starts above them. Only
        // `alloca` and the like put the record higher than that.
        let locals = machine::locals_size(&self.code, rule.function, at.address);
        let expected = sp
            + if LINK.is_none() {
                rule.pushed() + locals
            } else {
                0
            };
        let doubt = |record: u64| match (call_at(record)?, record.cmp(&expected)) {
            (Call::Indirect, Equal) => Some(0),
            (Call::To(target), Equal | Greater) if target == rule.function => Some(1),
            // After a tail call, the record names another function.
            (Call::To(_), Equal) => Some(2),
            (Call::Indirect, Greater) => Some(3),
            (Call::To(target), _) if target != rule.function => None,
            (_, _) => Some(4),
        };
        let mut records = Vec::from_iter(doubt(expected).map(|it| (it, expected)));
        if records.first().is_none_or(|&(doubt, _)| doubt > 1) {
            let others = readable_from(sp).filter(|&it| it != expected);
            records.extend(others.filter_map(|it| Some((doubt(it)?, it))));
        }
        records.sort_unstable();
        let records = records.into_iter().take(MOST_TRIES).map(|it| it.1);
        records.map(with_fp).collect()
    }
}
