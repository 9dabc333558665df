//! The items that a map has in flight, with no threads and no locks: read, applied, then consumed.
//! At most `limit` are in flight, and a failure keeps its place among the results.

use std::collections::VecDeque;

use crate::{Error, Result, Status};

pub(super) type Results<O> = VecDeque<Option<Result<O>>>;

/// What changes with each item comes first.
#[repr(C)]
pub(super) struct Window<I, O> {
    pub(super) read: u64,
    pub(super) started: u64,
    pub(super) applied: u64,
    pub(super) consumed: u64,
    /// In order, with a gap for each item that is being applied; or else as they were completed.
    results: Results<O>,
    /// An item has failed, so no later one is wanted.
    pub(super) is_halted: bool,
    is_ordered: bool,
    pub(super) limit: usize,
    /// Read, and waiting for a worker.
    inputs: VecDeque<I>,
    /// How the source ended.
    end: Option<Error>,
}

fn can_hold<T>(items: &mut VecDeque<T>, count: usize) -> bool {
    items.try_reserve(count.saturating_sub(items.len())).is_ok()
}

impl<I, O> Window<I, O> {
    pub(super) fn new(limit: usize, is_ordered: bool) -> Self {
        Self {
            limit,
            is_ordered,
            inputs: VecDeque::new(),
            results: VecDeque::new(),
            read: 0,
            started: 0,
            applied: 0,
            consumed: 0,
            end: None,
            is_halted: false,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.read - self.consumed < self.limit as u64
    }

    pub(super) fn is_nearly_full(&self) -> bool {
        self.read - self.consumed >= (self.limit - self.limit / 8) as u64
    }

    pub(super) fn has_input(&self) -> bool {
        !self.inputs.is_empty()
    }

    pub(super) fn is_applying(&self) -> bool {
        self.applied < self.started
    }

    /// Whether the source has ended, and all that it gave has been applied.
    pub(super) fn is_complete(&self) -> bool {
        self.end.is_some() && self.applied == self.read
    }

    pub(super) fn add(&mut self, input: I) {
        self.inputs.push_back(input);
        self.count_read();
    }

    /// Counts an input that never waits for a worker, and gives its number.
    pub(super) fn add_started(&mut self) -> u64 {
        let number = self.count_started();
        self.count_read();
        number
    }

    fn count_read(&mut self) {
        self.read += 1;
        // Room for the next is found now. If there is none, the consumer must make it.
        let in_flight = (self.read - self.consumed) as usize;
        let wanted = self.limit.min(in_flight + 1);
        if !(can_hold(&mut self.inputs, wanted) && can_hold(&mut self.results, wanted)) {
            self.limit = in_flight;
        }
    }

    /// The first end counts.
    pub(super) fn end(&mut self, how: &Error) {
        self.end.get_or_insert_with(|| how.clone());
    }

    /// The next input, and the number that its result must come back with.
    pub(super) fn start(&mut self) -> Option<(u64, I)> {
        let input = self.inputs.pop_front()?;
        Some((self.count_started(), input))
    }

    fn count_started(&mut self) -> u64 {
        if self.is_ordered {
            self.results.push_back(None);
        }
        self.started += 1;
        self.started - 1
    }

    pub(super) fn finish(&mut self, number: u64, result: Result<O>) {
        self.applied += 1;
        self.is_halted |= result.is_err();
        match self.is_ordered {
            true => self.results[(number - self.consumed) as usize] = Some(result),
            false => self.results.push_back(Some(result)),
        }
    }

    pub(super) fn can_take(&self) -> bool {
        self.results
            .front()
            .map_or_else(|| self.is_complete(), Option::is_some)
    }

    /// The next result or the end, if it is there. An error stays, for every later call.
    pub(super) fn take(&mut self) -> Option<Result<O>> {
        match self.results.front() {
            Some(Some(Ok(_))) => {
                self.consumed += 1;
                self.results.pop_front()?
            }
            Some(Some(Err(failure))) => Some(Err(failure.clone())),
            None if self.is_complete() => self.end.clone().map(Err),
            _ => None,
        }
    }

    pub(super) fn first_failure(&self) -> Option<&Error> {
        let mut failures = self
            .results
            .iter()
            .flatten()
            .filter_map(|it| it.as_ref().err());
        let of_source = self
            .end
            .as_ref()
            .filter(|end| end.status() != Status::Closed);
        failures.next().or(of_source)
    }

    pub(super) fn take_inputs(&mut self) -> VecDeque<I> {
        std::mem::take(&mut self.inputs)
    }

    /// For when no consumer is left. [`Window::finish`] must not be called afterwards.
    pub(super) fn take_results(&mut self) -> (Results<O>, Option<Error>) {
        (std::mem::take(&mut self.results), self.end.take())
    }
}
