//! When one bar is redrawn: at most once an interval, within an interval of a change, and with no
//! timer running while it stands still. Nothing here reads a clock or takes a lock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::counter::Counter;
use super::line::Line;
use super::options::{NEVER, Options, Role, Style};

/// An update has no fence, so it can miss the request for news while we miss its count. A second
/// look, this much later, closes that gap.
const SETTLE: Duration = Duration::from_millis(10);

/// A captured bar is drawn only inside its caller's calls, and a slow step makes a few in a row: an
/// update, a label, a note. Each is drawn, or the last would stay hidden for a whole step.
const CALLS_IN_A_STEP: u8 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Watch {
    /// Look for a change then. Updates need not tell.
    At(Instant),
    /// Updates have been asked to tell; look once more then.
    Settling(Instant),
    /// The next update tells.
    Asleep,
}

pub(super) struct Row {
    pub(super) counter: Arc<Counter>,
    pub(super) line: Line,
    pub(super) position: Option<usize>,
    pub(super) free_rows: (usize, usize),
    pub(super) width: Option<usize>,
    pub(super) transient: bool,
    /// Whether it is to go into the next frame.
    pub(super) is_due: bool,
    /// When it last fell due. `None` while it is not on the screen.
    pub(super) shown_at: Option<Instant>,
    pub(super) shown_from: Instant,
    shown_count: u64,
    is_edited: bool,
    is_captured: bool,
    is_logged: bool,
    draws_left: u8,
    interval: Duration,
    watch: Watch,
}

impl Row {
    pub(super) fn new(
        options: &Options,
        role: Role,
        counter: Arc<Counter>,
        (style, is_captured): (Style, bool),
        now: Instant,
    ) -> Self {
        let (interval, delay) = (options.interval_for(style), options.delay.min(NEVER));
        let is_logged = style == Style::Log;
        let wait = if is_logged {
            interval.max(delay)
        } else {
            delay
        };
        let mut row = Self {
            counter,
            line: Line::new(options, role.tag, now),
            position: options.position,
            free_rows: role.rows,
            width: options.width,
            transient: options.transient,
            is_due: false,
            shown_at: None,
            shown_from: now + delay,
            shown_count: options.initial,
            is_edited: !is_logged,
            is_captured,
            is_logged,
            draws_left: 0,
            interval,
            watch: Watch::At(now + wait),
        };
        row.look(now);
        if is_captured {
            row.hear(now);
        }
        row
    }

    /// When [`Row::look`] next has work to do.
    pub(super) fn next_look(&self) -> Option<Instant> {
        match self.watch {
            Watch::At(then) | Watch::Settling(then) => Some(then),
            Watch::Asleep => None,
        }
    }

    /// The timer's turn.
    pub(super) fn look(&mut self, now: Instant) {
        if self.next_look().is_none_or(|then| now < then) {
            return;
        }
        if self.is_captured {
            self.watch(Watch::Asleep);
        } else if self.is_edited || self.has_moved() {
            self.fall_due(now);
            self.watch(Watch::At(now + self.interval));
        } else if matches!(self.watch, Watch::At(_)) {
            self.watch(Watch::Settling(now + SETTLE));
        } else {
            self.watch(Watch::Asleep);
        }
    }

    /// Takes news of a change, and returns whether the timer must be woken.
    pub(super) fn hear(&mut self, now: Instant) -> bool {
        self.is_edited = true;
        if matches!(self.watch, Watch::At(_)) {
            return false;
        }
        let is_slow = self
            .shown_at
            .is_none_or(|then| now - then >= 2 * self.interval);
        if is_slow && self.is_captured && !self.is_logged {
            self.draws_left = CALLS_IN_A_STEP;
        }
        self.draws_left = self.draws_left.saturating_sub(1);
        self.fall_due(now);
        if self.draws_left == 0 {
            self.watch(Watch::At(now + self.interval));
        }
        self.draws_left == 0
    }

    pub(super) fn set_line(&mut self, line: Option<String>, now: Instant) {
        let was_blank = self.line.is_blank();
        self.line.own = line;
        // A bar that comes back on a screen does not wait for its turn.
        if was_blank && !self.is_logged && now >= self.shown_from {
            self.fall_due(now);
            self.watch(Watch::Asleep);
        }
    }

    /// A line of the caller's own changes only when the caller is asked for the next.
    fn has_moved(&self) -> bool {
        self.line.own.is_none() && self.counter.get() != self.shown_count
    }

    pub(super) fn fall_due(&mut self, now: Instant) {
        (self.is_due, self.is_edited) = (!self.line.is_blank(), false);
        if self.is_due {
            (self.shown_at, self.shown_count) = (Some(now), self.counter.get());
        }
    }

    fn watch(&mut self, watch: Watch) {
        self.watch = watch;
        self.counter.want_news(!matches!(watch, Watch::At(_)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which a bar is drawn, given those of its updates, and whether it sleeps.
    fn draws(how: (Style, bool), updates: impl IntoIterator<Item = u64>) -> (Vec<u64>, bool) {
        let role = Role {
            tag: String::new(),
            rows: (0, 1),
        };
        let log_interval = Some(Duration::from_secs(1));
        let options = Options {
            log_interval,
            ..Options::default()
        };
        let start = Instant::now();
        let mut row = Row::new(&options, role, Arc::new(Counter::new(0)), how, start);
        let (mut updates, mut drawn) = (updates.into_iter().peekable(), Vec::new());
        for tick in 0..10_000 {
            let now = start + Duration::from_millis(tick);
            row.look(now);
            if updates.next_if_eq(&tick).is_some() && row.counter.add(1) {
                row.hear(now);
            }
            drawn.extend(std::mem::take(&mut row.is_due).then_some(tick));
        }
        (drawn, row.next_look().is_none())
    }

    #[test]
    fn updates_that_suddenly_slow_down_are_drawn_on_time() {
        let updates = || (1..250).chain([2000, 5000]);
        let expected = vec![0, 100, 200, 300, 2000, 5000];
        assert_eq!(draws((Style::Terminal, false), updates()), (expected, true));
        assert_eq!(
            draws((Style::Log, false), updates()),
            (vec![1000, 2000, 5000], true)
        );
    }

    #[test]
    fn a_captured_bar_draws_each_call_of_a_slow_step_but_not_of_a_fast_loop() {
        let updates = (1..250).chain([2000, 2001, 5000, 5001]);
        let expected = vec![0, 1, 2, 102, 202, 2000, 2001, 5000, 5001];
        assert_eq!(draws((Style::Notebook, true), updates), (expected, true));
    }
}
