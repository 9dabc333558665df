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
use crate::os::unshared::Unshared;
use crate::os::{output, terminal, thread};
use crate::sync::plain;
use crate::{Deadline, Error, Result, Status};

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
    /// There for as long as the thread paints, unless the text is captured.
    file: Option<Arc<Unshared<File>>>,
    painter: Option<JoinHandle<()>>,
    is_painting: bool,
    is_writing: bool,
    is_full: bool,
    frames_written: u64,
}

impl State {
    /// The program may have closed the descriptor, as `closerange` does.
    fn can_write(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.get().is_ok())
    }

    fn measure(&mut self) {
        let file = (self.file.as_ref()).filter(|_| self.bars.style == Style::Terminal);
        if let Some(Ok(file)) = file.map(|file| file.get()) {
            self.bars.size = terminal::size(file.as_fd());
        }
    }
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
                file: None,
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
        if let Some(file) = file.filter(|_| !state.can_write()) {
            let file = Unshared::open(|| Ok(file)).map_err(|why| {
                Error::new(
                    Status::Exhausted,
                    format!("cannot keep the bar's descriptor: {why}"),
                )
            })?;
            state.file = Some(Arc::new(file));
            state.measure();
        }
        if !state.is_painting {
            let screen = self.clone();
            let painter = thread::spawn("unhang-progress", STACK, move || screen.paint());
            state.painter = Some(painter.inspect_err(|_| state.file = None)?);
            state.is_painting = true;
        }
        state.bars.open(row);
        self.has_work.notify_one();
        Ok(())
    }

    /// Changes a bar that is still open, and has it redrawn in its turn.
    pub(super) fn change(&self, bar: &Counter, change: impl FnOnce(&mut Row, Instant)) {
        let (mut state, now) = (self.lock(), Instant::now());
        let wakes_timer = state.bars.change(bar.id, |row| {
            change(row, now);
            row.hear(now)
        });
        if wakes_timer == Some(true) {
            self.has_work.notify_one();
        }
    }

    /// Has a bar's last line written and, if it was the last bar, sees the thread out.
    pub(super) fn close(&self, bar: &Counter) {
        let mut state = self.lock();
        if !state.bars.close(bar.id, Instant::now()) {
            return;
        }
        let deadline = Deadline::after(PATIENCE);
        let state = self.flush(state, deadline);
        let mut state = self.wait(state, deadline, |state| {
            state.is_painting && state.bars.is_empty()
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

    pub(super) fn hide(&self, bar: &Counter) {
        let mut state = self.lock();
        if self.style != Style::Log {
            state.bars.hide(bar.id);
            drop(self.flush(state, Deadline::after(PATIENCE)));
        }
    }

    /// Prints a line above the bars. Returns false if no thread or no descriptor is left for that.
    pub(super) fn print(&self, line: &str) -> bool {
        let mut state = self.lock();
        let can_write = state.can_write();
        if can_write {
            state.bars.print(line);
            drop(self.flush(state, Deadline::after(PATIENCE)));
        }
        can_write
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

    fn paint(&self) {
        let mut state = self.lock();
        loop {
            let now = Instant::now();
            let next_timer = state.bars.run_timers(now);
            if let Some(file) = state.file.clone().filter(|_| state.bars.has_news()) {
                state = self.write(state, file, now);
            } else if state.bars.is_empty() {
                break;
            } else if let Some(then) = next_timer {
                let woken = self.has_work.wait_timeout(state, then - now);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            } else {
                state = (self.has_work.wait(state)).unwrap_or_else(PoisonError::into_inner);
            }
        }
        let file = state.file.take();
        state.is_painting = false;
        self.has_painted.notify_all();
        drop((state, file));
    }

    /// A frame that cannot be written is dropped.
    fn write<'a>(
        &'a self,
        mut state: Locked<'a>,
        file: Arc<Unshared<File>>,
        now: Instant,
    ) -> Locked<'a> {
        state.measure();
        let frame = state.bars.frame(now);
        let deadline = match state.is_full {
            true => Deadline::Now,
            false => Deadline::after(PATIENCE),
        };
        state.is_writing = true;
        drop(state);
        let written = (file.get())
            .and_then(|file| output::write(file.as_raw_fd(), frame.as_bytes(), deadline));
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
