//! The bars and messages that share one destination, and the next frame that they make.
//!
//! Nothing here visits every bar, so a call costs about the same however many are open.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::canvas::Canvas;
use super::options::Style;
use super::row::Row;

/// While nobody takes the text, lines beyond this many bytes are dropped.
const BACKLOG_LIMIT: usize = 1 << 20;

/// The rows that a bar may take: `first`, and every `step` after it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Placement {
    first: usize,
    step: usize,
    is_automatic: bool,
}

/// What a bar is filed under.
#[derive(Clone, Copy, Default, PartialEq)]
struct Keys {
    timer: Option<Instant>,
    is_due: bool,
    shown: Option<Placement>,
}

impl Keys {
    fn of(row: &Row) -> Self {
        let (first, step) = row.position.map_or(row.free_rows, |position| (position, 1));
        Self {
            timer: row.next_look(),
            is_due: row.is_due,
            shown: row.shown_at.map(|_| Placement {
                first,
                step: step.max(1),
                is_automatic: row.position.is_none(),
            }),
        }
    }
}

/// The bars' ids, by each of their [`Keys`].
#[derive(Default)]
struct Index {
    timers: BTreeSet<(Instant, u64)>,
    due: BTreeSet<u64>,
    shown: BTreeMap<Placement, BTreeSet<u64>>,
    shown_count: usize,
}

impl Index {
    fn refile(&mut self, id: u64, old: Keys, new: Keys) {
        if old == new {
            return;
        }
        old.timer.map(|then| self.timers.remove(&(then, id)));
        self.timers.extend(new.timer.map(|then| (then, id)));
        self.due.remove(&id);
        self.due.extend(new.is_due.then_some(id));
        if let Some(placement) = old.shown {
            let ids = self.shown.entry(placement).or_default();
            if ids.remove(&id) && ids.is_empty() {
                self.shown.remove(&placement);
            }
            self.shown_count -= 1;
        }
        if let Some(placement) = new.shown {
            self.shown.entry(placement).or_default().insert(id);
            self.shown_count += 1;
        }
    }
}

pub(super) struct Bars {
    pub(super) style: Style,
    /// Columns and rows, where they are known.
    pub(super) size: (Option<usize>, Option<usize>),
    rows: BTreeMap<u64, Row>,
    index: Index,
    /// The bar on each row of the last frame.
    layout: Vec<Option<u64>>,
    is_paused: bool,
    is_stale: bool,
    above: String,
    canvas: Canvas,
}

impl Bars {
    pub(super) fn new(style: Style, is_paused: bool) -> Self {
        Self {
            style,
            size: (None, None),
            rows: BTreeMap::new(),
            index: Index::default(),
            layout: Vec::new(),
            is_paused,
            is_stale: false,
            above: String::new(),
            canvas: Canvas::default(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(super) fn open(&mut self, row: Row) {
        let id = row.counter.id;
        self.index.refile(id, Keys::default(), Keys::of(&row));
        self.rows.insert(id, row);
    }

    /// `None` if that bar is closed.
    pub(super) fn change<T>(&mut self, id: u64, change: impl FnOnce(&mut Row) -> T) -> Option<T> {
        let row = self.rows.get_mut(&id)?;
        let before = Keys::of(row);
        let value = change(row);
        self.index.refile(id, before, Keys::of(row));
        Some(value)
    }

    /// Gives each timer that has run out its turn. Returns when the next one does.
    pub(super) fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let &(then, id) = self.index.timers.first()?;
            if now < then {
                return Some(then);
            }
            self.change(id, |row| row.look(now));
        }
    }

    pub(super) fn print(&mut self, line: &str) {
        if self.above.len() < BACKLOG_LIMIT {
            self.above.extend([line, "\n"]);
        }
    }

    pub(super) fn pause(&mut self, is_paused: bool) {
        self.is_stale |= self.is_paused != is_paused;
        self.is_paused = is_paused;
    }

    pub(super) fn hide(&mut self, id: u64) {
        let shown_at = self.change(id, |row| row.shown_at.take());
        self.is_stale |= shown_at.flatten().is_some();
    }

    /// Returns whether the bar was open.
    pub(super) fn close(&mut self, id: u64, now: Instant) -> bool {
        let Some(row) = self.rows.remove(&id) else {
            return false;
        };
        self.index.refile(id, Keys::of(&row), Keys::default());
        row.counter.want_news(false);
        self.is_stale = true;
        let is_in_log = self.style == Style::Log && row.shown_at.is_some();
        if now >= row.shown_from && !row.line.is_blank() && (!row.transient || is_in_log) {
            self.print(&row.line.last(row.counter.get(), now, self.width(&row, 1)));
        }
        true
    }

    pub(super) fn has_news(&self) -> bool {
        self.is_stale || !self.above.is_empty() || !self.index.due.is_empty()
    }

    pub(super) fn frame(&mut self, now: Instant) -> String {
        if !self.has_news() {
            return String::new();
        }
        let is_log = self.style == Style::Log;
        let layout = match is_log || self.is_paused {
            true => Vec::new(),
            false => self.lay_out(),
        };
        let is_due = |id| self.index.due.contains(id);
        self.is_stale |= layout != self.layout || layout.iter().flatten().any(is_due);
        while let Some(&id) = self.index.due.first() {
            let line = self.change(id, |row| {
                row.is_due = false;
                (is_log && !row.line.is_blank())
                    .then(|| row.line.running(row.counter.get(), now, None))
            });
            line.flatten().inspect(|line| self.print(line));
        }
        // A bar that has no room on the screen changes nothing there.
        if !std::mem::take(&mut self.is_stale) && self.above.is_empty() {
            return String::new();
        }
        let grid: Vec<_> = layout.iter().map(|&id| self.draw(id?, now)).collect();
        self.layout = layout;
        (self.canvas).frame(self.style, &std::mem::take(&mut self.above), &grid)
    }

    fn draw(&mut self, id: u64, now: Instant) -> Option<String> {
        let width = self.width(self.rows.get(&id)?, self.index.shown_count);
        self.change(id, |row| row.line.running(row.counter.get(), now, width))
    }

    /// Bars that asked for a row go first. Those that do not fit on the screen wait for room.
    fn lay_out(&self) -> Vec<Option<u64>> {
        let height = self.size.1.unwrap_or(24).saturating_sub(1).max(1);
        let on_screen = (self.index.shown.iter()).take_while(|(at, _)| at.first < height);
        let mut candidates: Vec<_> = on_screen
            .flat_map(|(&at, ids)| ids.iter().take(height).map(move |&id| (id, at)))
            .collect();
        candidates.sort_by_key(|&(id, at)| (at.is_automatic, id));
        let mut grid = Vec::<Option<u64>>::new();
        for (id, at) in candidates {
            let mut places = (at.first..height).step_by(at.step);
            if let Some(place) = places.find(|&place| grid.get(place).is_none_or(Option::is_none)) {
                grid.resize(grid.len().max(place + 1), None);
                grid[place] = Some(id);
            }
        }
        grid
    }

    fn width(&self, row: &Row, bars: usize) -> Option<usize> {
        match (self.style, self.size.0) {
            (Style::Log, _) => None,
            (Style::Notebook, _) => row.width.or((bars == 1).then_some(100)),
            // The last column stays free, as some terminals wrap when it is filled.
            (_, Some(columns)) => Some(row.width.unwrap_or(columns).min(columns - 1)),
            (_, None) => row.width.or(Some(79)),
        }
    }
}
