//! The bars and messages that share one destination, and the next frame that they make.

use std::sync::Arc;
use std::time::Instant;

use super::canvas::Canvas;
use super::counter::Counter;
use super::options::Style;
use super::row::Row;

/// While nobody takes the text, lines beyond this many bytes are dropped.
const BACKLOG_LIMIT: usize = 1 << 20;

pub(super) struct Bars {
    pub(super) style: Style,
    /// Columns and rows, where they are known.
    pub(super) size: (Option<usize>, Option<usize>),
    pub(super) rows: Vec<Row>,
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
            rows: Vec::new(),
            is_paused,
            is_stale: false,
            above: String::new(),
            canvas: Canvas::default(),
        }
    }

    /// A bar is known by its counter.
    pub(super) fn find(&self, bar: &Arc<Counter>) -> Option<usize> {
        (self.rows.iter()).position(|row| Arc::ptr_eq(&row.counter, bar))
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

    pub(super) fn hide(&mut self, index: usize) {
        self.is_stale |= self.rows[index].shown_at.take().is_some();
    }

    pub(super) fn close(&mut self, index: usize, now: Instant) {
        let row = self.rows.remove(index);
        row.counter.want_news(false);
        self.is_stale = true;
        let is_in_log = self.style == Style::Log && row.shown_at.is_some();
        if now >= row.shown_from && (!row.transient || is_in_log) {
            self.print(&row.line.last(row.counter.get(), now, self.width(&row, 1)));
        }
    }

    pub(super) fn has_news(&self) -> bool {
        self.is_stale || !self.above.is_empty() || self.rows.iter().any(|row| row.is_due)
    }

    pub(super) fn frame(&mut self, now: Instant) -> String {
        if !self.has_news() {
            return String::new();
        }
        let mut rows = std::mem::take(&mut self.rows);
        let mut grid = Vec::new();
        if self.style == Style::Log {
            for row in rows.iter_mut().filter(|row| row.is_due) {
                self.print(&row.line.running(row.counter.get(), now, None));
            }
        } else if !self.is_paused {
            grid = self.lay_out(&mut rows, now);
        }
        rows.iter_mut().for_each(|row| row.is_due = false);
        (self.rows, self.is_stale) = (rows, false);
        (self.canvas).frame(self.style, &std::mem::take(&mut self.above), &grid)
    }

    /// Bars that asked for a row go first. Those that do not fit on the screen wait for room.
    fn lay_out(&self, rows: &mut [Row], now: Instant) -> Vec<Option<String>> {
        let height = self.size.1.unwrap_or(24).saturating_sub(1).max(1);
        let mut shown: Vec<_> = rows
            .iter_mut()
            .filter(|row| row.shown_at.is_some())
            .collect();
        shown.sort_by_key(|row| row.position.is_none());
        let (bars, mut grid) = (shown.len(), Vec::<Option<String>>::new());
        for row in shown {
            let (first, step) = row.position.map_or(row.free_rows, |position| (position, 1));
            let mut places = (first..height).step_by(step.max(1));
            if let Some(place) = places.find(|&place| grid.get(place).is_none_or(Option::is_none)) {
                grid.resize(grid.len().max(place + 1), None);
                let width = self.width(row, bars);
                grid[place] = Some(row.line.running(row.counter.get(), now, width));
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
