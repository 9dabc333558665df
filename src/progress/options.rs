//! A bar's options, and who draws. An argument beats a variable, and a wrong variable only warns.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::os::output;
use crate::rank::{self, Rank};
use crate::{Error, Result, env, text};

/// Which ranks draw a bar. The others only count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Show {
    /// Rank 0.
    RankZero,
    /// Each node's first rank, labelled. Where the local rank is unknown, rank 0.
    EachNode,
    /// Every rank, labelled.
    All,
    /// None.
    Never,
}

/// How bars are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// Stacked bars, redrawn in place.
    Terminal,
    /// All bars on one line, redrawn with a carriage return alone.
    Notebook,
    /// Whole lines at a slow pace, with no escape code.
    Log,
}

/// Where bars are drawn. Bars with the same destination share it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Output {
    /// The process's standard error.
    #[default]
    Stderr,
    /// An open file, pipe or terminal.
    Descriptor(OwnedFd),
    /// Nowhere: the caller takes the text with [`Progress::read`](super::Progress::read). The number
    /// is the caller's own name for the destination.
    Capture(u64),
}

/// How large numbers are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prefixes {
    /// In full.
    #[default]
    None,
    /// With k, M and G for powers of 1000.
    Decimal,
    /// With k, M and G for powers of 1024.
    Binary,
}

/// What [`Progress::new`](super::Progress::new) takes. Fill the rest with `..Default::default()`.
#[derive(Debug, Default)]
pub struct Options {
    /// The text before the bar.
    pub label: String,
    /// The count at which the work is done, if that is known.
    pub total: Option<u64>,
    /// The count to resume from. It has no part in the rate.
    pub initial: u64,
    /// What is counted; by default `it`.
    pub unit: Option<String>,
    /// How many units one count stands for; by default 1.
    pub multiplier: Option<f64>,
    /// How large numbers are written.
    pub prefixes: Prefixes,
    /// This process's rank; by default it is detected.
    pub rank: Option<Rank>,
    /// Which ranks draw; by default as `UNHANG_PROGRESS` says, or rank 0.
    pub show: Option<Show>,
    /// Where to draw.
    pub output: Output,
    /// How to draw; by default as on a terminal if it is one, and else as in a log.
    pub style: Option<Style>,
    /// The row on a terminal, from 0; by default the first free one.
    pub position: Option<usize>,
    /// The most columns to use; by default the terminal's.
    pub width: Option<usize>,
    /// Wipe the bar when it closes. In a log it then gets a last line only if it has had another.
    pub transient: bool,
    /// Draw with `#` only, as is done anyway on a terminal whose locale is not UTF-8.
    pub ascii: bool,
    /// Show nothing until this long has passed.
    pub delay: Duration,
    /// The time between redraws; by default 0.1 s, and at least 10 ms.
    pub interval: Option<Duration>,
    /// The time between a log's lines; by default `UNHANG_PROGRESS_LOG_INTERVAL`, or 30 s.
    pub log_interval: Option<Duration>,
}

/// This rank's part in drawing a bar.
pub(super) struct Role {
    /// Goes before the label.
    pub(super) tag: String,
    /// Ranks that share a terminal take turns at its rows: this rank's first, and the step.
    pub(super) rows: (usize, usize),
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        match self.multiplier {
            Some(given) if !(given.is_finite() && given > 0.0) => Err(Error::invalid(format!(
                "multiplier is {given}; give a finite number above 0"
            ))),
            _ => Ok(()),
        }
    }

    /// `None` if this rank does not draw.
    pub(super) fn role(&self) -> Option<Role> {
        static RANK_WARNED: AtomicBool = AtomicBool::new(false);
        let show = self.show.unwrap_or_else(show_by_default);
        if show == Show::Never {
            return None;
        }
        let me = self.rank.clone().map_or_else(rank::detect, Ok);
        let me = me.unwrap_or_else(|why| {
            warn_once(&RANK_WARNED, &format!("{why}; drawing bars as rank 0"));
            Rank::alone()
        });
        let local = me.local_rank.unwrap_or(me.rank);
        let is_labelled = show != Show::RankZero && me.world_size != Some(1);
        let tag = is_labelled.then(|| format!("[rank {}] ", me.rank));
        let rows = match show {
            Show::All if is_labelled => (local as usize, me.world_size.unwrap_or(1) as usize),
            Show::All => (0, 1),
            Show::EachNode if local == 0 => (0, 1),
            _ if me.rank == 0 => (0, 1),
            _ => return None,
        };
        let tag = tag.unwrap_or_default();
        Some(Role { tag, rows })
    }

    pub(super) fn interval_for(&self, style: Style) -> Duration {
        let interval = match style {
            Style::Log => self.log_interval.unwrap_or_else(log_interval_by_default),
            _ => self.interval.unwrap_or(Duration::from_millis(100)),
        };
        interval.clamp(Duration::from_millis(10), NEVER)
    }
}

/// Longer than any job, yet safe to add to the clock.
pub(super) const NEVER: Duration = Duration::from_secs(1 << 32);

fn show_by_default() -> Show {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let parse = |given: &str| match given.to_lowercase().as_str() {
        "rank0" => Some(Show::RankZero),
        "node" => Some(Show::EachNode),
        "all" => Some(Show::All),
        "none" | "off" => Some(Show::Never),
        _ => None,
    };
    setting(
        "UNHANG_PROGRESS",
        "rank0, node, all or none",
        &WARNED,
        parse,
    )
    .unwrap_or(Show::RankZero)
}

fn log_interval_by_default() -> Duration {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let parse = |given: &str| {
        let seconds: f64 = given.parse().ok().filter(|&seconds| seconds >= 0.0)?;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(NEVER))
    };
    let name = "UNHANG_PROGRESS_LOG_INTERVAL";
    setting(name, "a number of seconds", &WARNED, parse).unwrap_or(Duration::from_secs(30))
}

fn setting<T>(
    name: &str,
    expected: &str,
    warned: &AtomicBool,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Option<T> {
    let given = env::variable(name)?;
    let value = parse(&given);
    if value.is_none() {
        let given = text::one_line(&text::cut(given, 64));
        let message = format!("{name} is \"{given}\", so it is ignored; set it to {expected}");
        warn_once(warned, &message);
    }
    value
}

fn warn_once(warned: &AtomicBool, message: &str) {
    if !warned.swap(true, Ordering::Relaxed) {
        output::warn(message);
    }
}

pub(super) fn locale_is_utf8() -> bool {
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
        .into_iter()
        .find_map(env::variable);
    locale.is_some_and(|name| name.to_lowercase().contains("utf"))
}
