//! One destination for bars, and the thread that paints it while it has any.
//!
//! Only that thread writes, and never under the lock. A caller waits for it for a second at most,
//! and not at all once the destination has proved to be full.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::bars::Bars;
use super::counter::Counter;
use super::options::Style;
use super::row::Row;
use crate::os::{output, terminal, thread};
use crate::sync::plain;
use crate::{Deadline, Result};

pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// Far more than painting needs, as a thread's stack also holds every library's thread-locals.
const STACK: usize = 2 << 20;

/// What tells one destination from another.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    File { device: u64, inode: u64 },
    Capture(u64),
}

pub(super) struct Screen {
    pub(super) destination: Destination,
    pub(super) style: Style,
    state: Mutex<State>,
    has_work: Condvar,
    has_painted: Condvar,
}

struct State {
    bars: Bars,
    /// Captured text that has been drawn and not yet taken.
    unread: String,
    painter: Option<JoinHandle<()>>,
    is_painting: bool,
    is_writing: bool,
    is_full: bool,
    frames_written: u64,
}

type Locked<'a> = MutexGuard<'a, State>;

impl Screen {
    pub(super) fn new(destination: Destination, style: Style, is_paused: bool) -> Arc<Self> {
        Arc::new(Self {
            destination,
            style,
            state: Mutex::new(State {
                bars: Bars::new(style, is_paused),
                unread: String::new(),
                painter: None,
                is_painting: false,
                is_writing: false,
                is_full: false,
                frames_written: 0,
            }),
            has_work: Condvar::new(),
            has_painted: Condvar::new(),
        })
    }

    pub(super) fn is_captured(&self) -> bool {
        matches!(self.destination, Destination::Capture(_))
    }

    /// A full one is remembered, so that later bars do not each wait for it again.
    pub(super) fn is_worth_keeping(&self) -> bool {
        let state = self.lock();
        state.is_painting || state.is_full
    }

    pub(super) fn open(self: &Arc<Self>, row: Row, file: Option<File>) -> Result<()> {
        let mut state = self.lock();
        if !state.is_painting {
            measure(&mut state.bars, file.as_ref());
            let screen = self.clone();
            let paint = move || screen.paint(file.as_ref());
            state.painter = Some(thread::spawn("unhang-progress", STACK, paint)?);
            state.is_painting = true;
        }
        state.bars.rows.push(row);
        self.has_work.notify_one();
        Ok(())
    }

    /// Changes a bar that is still open, and has it redrawn in its turn.
    pub(super) fn change(&self, bar: &Arc<Counter>, change: impl FnOnce(&mut Row, Instant)) {
        let (mut state, now) = (self.lock(), Instant::now());
        if let Some(index) = state.bars.find(bar) {
            let row = &mut state.bars.rows[index];
            change(row, now);
            if row.hear(now) {
                self.has_work.notify_one();
            }
        }
    }

    /// Has a bar's last line written and, if it was the last bar, sees the thread out.
    pub(super) fn close(&self, bar: &Arc<Counter>) {
        let mut state = self.lock();
        let Some(index) = state.bars.find(bar) else {
            return;
        };
        state.bars.close(index, Instant::now());
        let deadline = Deadline::after(PATIENCE);
        let state = self.flush(state, deadline);
        let mut state = self.wait(state, deadline, |state| {
            state.is_painting && state.bars.rows.is_empty()
        });
        let painter = (!state.is_painting).then(|| state.painter.take()).flatten();
        drop(state);
        if let Some(painter) = painter {
            // It has only its descriptor left to close, but on a dead file system that can hang.
            while !painter.is_finished() && !deadline.has_passed() {
                std::thread::sleep(Duration::from_micros(20));
            }
            drop(painter.is_finished().then(|| painter.join()));
        }
    }

    pub(super) fn hide(&self, bar: &Arc<Counter>) {
        let mut state = self.lock();
        if let Some(index) = state.bars.find(bar).filter(|_| self.style != Style::Log) {
            state.bars.hide(index);
            drop(self.flush(state, Deadline::after(PATIENCE)));
        }
    }

    /// Prints a line above the bars. Returns false if there is no thread left to do that.
    pub(super) fn print(&self, line: &str) -> bool {
        let mut state = self.lock();
        let is_painting = state.is_painting;
        if is_painting {
            state.bars.print(line);
            drop(self.flush(state, Deadline::after(PATIENCE)));
        }
        is_painting
    }

    pub(super) fn pause(&self, is_paused: bool) {
        self.lock().bars.pause(is_paused);
        self.has_work.notify_one();
    }

    pub(super) fn wait_until_painted(&self, deadline: Deadline) {
        drop(self.flush(self.lock(), deadline));
    }

    /// Lends out the captured text that is ready. It stays until `take` clears it.
    pub(super) fn read<T>(&self, take: impl FnOnce(&mut String) -> T) -> T {
        let state = &mut *self.lock();
        if self.is_captured() {
            state.unread += &state.bars.frame(Instant::now());
        }
        take(&mut state.unread)
    }

    fn lock(&self) -> Locked<'_> {
        plain::lock(&self.state)
    }

    /// Waits until all that has been asked for so far is written.
    fn flush<'a>(&self, state: Locked<'a>, deadline: Deadline) -> Locked<'a> {
        self.has_work.notify_one();
        let frames = u64::from(state.is_writing) + u64::from(state.bars.has_news());
        let goal = state.frames_written + frames;
        self.wait(state, deadline, |state| {
            !self.is_captured() && state.is_painting && state.frames_written < goal
        })
    }

    fn wait<'a>(
        &self,
        state: Locked<'a>,
        deadline: Deadline,
        is_busy: impl Fn(&State) -> bool,
    ) -> Locked<'a> {
        let left = deadline.remaining().unwrap_or(PATIENCE);
        let waiting = |state: &mut State| !state.is_full && is_busy(state);
        let woken = self.has_painted.wait_timeout_while(state, left, waiting);
        let (mut state, wait) = woken.unwrap_or_else(PoisonError::into_inner);
        state.is_full |= wait.timed_out() && state.is_writing;
        state
    }

    fn paint(&self, file: Option<&File>) {
        let mut state = self.lock();
        loop {
            let now = Instant::now();
            state.bars.rows.iter_mut().for_each(|row| row.look(now));
            if let Some(file) = file.filter(|_| state.bars.has_news()) {
                state = self.write(state, file, now);
            } else if state.bars.rows.is_empty() {
                break;
            } else if let Some(then) = state.bars.rows.iter().filter_map(Row::next_look).min() {
                let woken = self.has_work.wait_timeout(state, then - now);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            } else {
                state = (self.has_work.wait(state)).unwrap_or_else(PoisonError::into_inner);
            }
        }
        state.is_painting = false;
        self.has_painted.notify_all();
    }

    /// A frame that cannot be written is dropped.
    fn write<'a>(&'a self, mut state: Locked<'a>, file: &File, now: Instant) -> Locked<'a> {
        measure(&mut state.bars, Some(file));
        let frame = state.bars.frame(now);
        let patience = if state.is_full {
            Duration::ZERO
        } else {
            PATIENCE
        };
        state.is_writing = true;
        drop(state);
        let written = output::write(
            file.as_raw_fd(),
            frame.as_bytes(),
            Deadline::after(patience),
        );
        let mut state = self.lock();
        if !frame.is_empty() {
            state.is_full = written.is_err_and(|why| why.kind() == std::io::ErrorKind::TimedOut);
        }
        state.is_writing = false;
        state.frames_written += 1;
        self.has_painted.notify_all();
        state
    }
}

fn measure(bars: &mut Bars, file: Option<&File>) {
    if let Some(file) = file.filter(|_| bars.style == Style::Terminal) {
        bars.size = terminal::size(file.as_fd());
    }
}
