//! Progress bars that cost a counter increment, share nothing between processes, and never stop the
//! trainer. By default only rank 0 draws: stacked bars on a terminal, and a few whole lines in a log.
//!
//! It may import `rank`, `registry`, `sync` and `os`.
//!
//! ```
//! use unhang::progress::{self, Options, Progress};
//!
//! let bar = Progress::new(Options {
//!     label: "epoch 1".into(),
//!     total: Some(100),
//!     ..Options::default()
//! })?;
//! for _ in 0..100 {
//!     bar.add(1);
//! }
//! bar.set_note("loss=0.25")?;
//! progress::print("saved a checkpoint");
//! # Ok::<(), unhang::Error>(())
//! ```

mod bars;
mod canvas;
mod counter;
mod line;
mod options;
mod row;
mod screen;
mod screens;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use counter::Counter;
pub use options::{Options, Output, Prefixes, Show, Style};
use row::Row;
use screen::Screen;
pub use screens::{pause, print, resume};

use crate::Result;
use crate::os::fork::Origin;
use crate::registry::{Kind, Listed, Listing, Stats};
use crate::sync::plain;

/// One bar. Any thread may update it. It is in the census until it is closed or dropped.
///
/// In a forked child an inherited bar draws nothing, and the calls that can fail say why.
pub struct Progress {
    counter: Arc<Counter>,
    origin: Origin,
    /// Relaxed: a thread that misses it only has the bar redrawn once as it is.
    has_own_line: AtomicBool,
    screen: Option<Arc<Screen>>,
    listing: Mutex<Option<Listing>>,
}

impl Listed for Counter {
    fn describe(&self, stats: &mut Stats) {
        stats.consumed = self.get();
    }
}

impl Progress {
    /// Opens a bar. The first one on a destination starts a thread, which ends with the last.
    pub fn new(options: Options) -> Result<Self> {
        options.check()?;
        let counter = Arc::new(Counter::new(options.initial));
        let listing = Listing::new(Kind::Progress, &options.label, counter.clone());
        Ok(Self {
            listing: Mutex::new(Some(listing)),
            origin: Origin::current(),
            has_own_line: AtomicBool::new(false),
            screen: screens::open(options, &counter)?,
            counter,
        })
    }

    /// Counts work. Returns whether [`Progress::read`] has news: captured text, or the error for an
    /// inherited bar. It is also true when [`Progress::set_line`] is due.
    #[inline]
    pub fn add(&self, count: u64) -> bool {
        (self.counter.add(count) | self.origin.is_inherited()) && self.tell_screen()
    }

    #[cold]
    #[inline(never)]
    fn tell_screen(&self) -> bool {
        let _stay = crate::os::thread_sanitizer::inside();
        self.has_own_line.load(Relaxed)
            || self.refresh().is_err()
            || self.screen.as_deref().is_some_and(Screen::is_captured)
    }

    /// The count so far.
    pub fn count(&self) -> u64 {
        self.counter.get()
    }

    /// Whether this rank draws the bar.
    pub fn is_shown(&self) -> bool {
        self.screen.is_some()
    }

    /// Moves the count. Before any work has been counted this is a resume, with no part in the rate.
    pub fn set_count(&self, count: u64) -> Result<()> {
        self.origin.check()?;
        let before = self.count();
        self.counter.set(count);
        self.change(|row, now| row.line.jump(before, count, now))
    }

    /// Starts again from 0, with a fresh clock.
    pub fn reset(&self) -> Result<()> {
        self.origin.check()?;
        self.counter.set(0);
        self.change(|row, now| row.line.restart(0, now))
    }

    /// Changes the count at which the work is done.
    pub fn set_total(&self, total: Option<u64>) -> Result<()> {
        self.change(|row, _| row.line.total = total)
    }

    /// Changes the text before the bar.
    pub fn set_label(&self, label: &str) -> Result<()> {
        self.change(|row, _| row.line.label = line::shown(label))
    }

    /// Changes the text after the rate.
    pub fn set_note(&self, note: &str) -> Result<()> {
        self.change(|row, _| row.line.note = line::shown(note))
    }

    /// Shows the caller's own line, cut to the width, or for `None` the library's again. An empty
    /// one draws nothing, not even a last line. [`Progress::add`] says when the next is due.
    pub fn set_line(&self, line: Option<&str>) -> Result<()> {
        self.has_own_line.store(line.is_some(), Relaxed);
        self.change(|row, now| row.set_line(line.map(line::shown_whole), now))?;
        if line == Some("") {
            self.hide()
        } else {
            Ok(())
        }
    }

    /// Has the bar redrawn in its turn, though nothing has changed but the time.
    pub fn refresh(&self) -> Result<()> {
        self.change(|_, _| {})
    }

    /// Takes the bar off its screen until it next changes, waiting a second at most.
    pub fn hide(&self) -> Result<()> {
        self.origin.check()?;
        if let Some(screen) = &self.screen {
            screen.hide(&self.counter);
        }
        Ok(())
    }

    /// Takes the text that is ready for this bar's [`Output::Capture`], which is often none.
    ///
    /// Call it when [`Progress::add`] says so, and after any other call.
    ///
    /// ```
    /// use unhang::progress::{Options, Output, Progress, Show};
    ///
    /// let (output, show) = (Output::Capture(1), Some(Show::All));
    /// let bar = Progress::new(Options { total: Some(4), output, show, ..Options::default() })?;
    /// bar.add(3);
    /// bar.close();
    /// assert!(bar.read()?.contains("75% 3/4"));
    /// # Ok::<(), unhang::Error>(())
    /// ```
    pub fn read(&self) -> Result<String> {
        self.read_with(std::mem::take)
    }

    pub(crate) fn read_with<T>(&self, take: impl FnOnce(&mut String) -> T) -> Result<T> {
        self.origin.check()?;
        Ok(match &self.screen {
            Some(screen) => screen.read(take),
            None => take(&mut String::new()),
        })
    }

    /// Writes the last line, waiting a second at most. From then on the bar only counts.
    pub fn close(&self) {
        if self.origin.is_inherited() {
            return;
        }
        if let Some(screen) = &self.screen {
            screen.close(&self.counter);
        }
        *plain::lock(&self.listing) = None;
    }

    fn change(&self, change: impl FnOnce(&mut Row, Instant)) -> Result<()> {
        self.origin.check()?;
        if let Some(screen) = &self.screen {
            screen.change(&self.counter, change);
        }
        Ok(())
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.close();
        if self.origin.is_inherited() {
            // The parent's thread may have been changing the screen at the fork.
            std::mem::forget(self.screen.take());
        }
    }
}
