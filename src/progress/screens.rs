//! The process's screens, one for each destination. A forked child starts with none.

use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::counter::Counter;
use super::options::{self, Options, Output, Style};
use super::row::Row;
use super::screen::{Destination, PATIENCE, Screen};
use crate::os::fork::PerProcess;
use crate::os::{output, terminal};
use crate::sync::plain;
use crate::{Deadline, env, text};

#[derive(Default)]
struct Screens {
    open: Vec<Arc<Screen>>,
    pauses: usize,
}

fn screens() -> MutexGuard<'static, Screens> {
    static SCREENS: PerProcess<Mutex<Screens>> = PerProcess::new();
    plain::lock(SCREENS.get())
}

/// Puts a bar on its screen. It has none if this rank does not draw, or stderr is closed.
pub(super) fn open(mut options: Options, bar: &Arc<Counter>) -> crate::Result<Option<Arc<Screen>>> {
    let Some(role) = options.role() else {
        return Ok(None);
    };
    let Some((destination, file)) = locate(std::mem::take(&mut options.output)) else {
        return Ok(None);
    };
    let can_redraw = file.as_ref().is_some_and(File::is_terminal)
        && env::variable("TERM").as_deref() != Some("dumb");
    let natural = if can_redraw {
        Style::Terminal
    } else {
        Style::Log
    };
    let style = options.style.unwrap_or(natural);
    options.ascii |= file.is_some() && !options::locale_is_utf8();
    let row = Row::new(
        &options,
        role,
        bar.clone(),
        (style, file.is_none()),
        Instant::now(),
    );

    let mut all = screens();
    all.open.retain(|screen| screen.is_worth_keeping());
    let same = |screen: &&Arc<Screen>| (screen.destination, screen.style) == (destination, style);
    let screen = all.open.iter().find(same).cloned().unwrap_or_else(|| {
        let screen = Screen::new(destination, style, all.pauses > 0);
        all.open.push(screen.clone());
        screen
    });
    screen.open(row, file)?;
    Ok(Some(screen))
}

fn locate(output: Output) -> Option<(Destination, Option<File>)> {
    let file = File::from(match output {
        Output::Capture(name) => return Some((Destination::Capture(name), None)),
        Output::Descriptor(fd) => fd,
        Output::Stderr => terminal::duplicate(output::STDERR).ok()?,
    });
    let about = file.metadata().ok()?;
    let (device, inode) = (about.dev(), about.ino());
    Some((Destination::File { device, inode }, Some(file)))
}

/// Prints a line on stderr, above any bars there, on whichever rank calls it.
///
/// Control characters are spelt out. If stderr stays full for a second, the line is dropped.
pub fn print(message: &str) {
    let line = text::lines(message);
    let stderr = locate(Output::Stderr).map(|(destination, _)| destination);
    let mut shown = screens().open.clone();
    shown.retain(|screen| Some(screen.destination) == stderr);
    if !shown.iter().any(|screen| screen.print(&line)) {
        print_alone(&(line + "\n"));
    }
}

/// Only the first of many lines waits for a stderr that stays full.
fn print_alone(line: &str) {
    static IS_FULL: AtomicBool = AtomicBool::new(false);
    let deadline = match IS_FULL.load(Ordering::Relaxed) {
        true => Deadline::Now,
        false => Deadline::after(PATIENCE),
    };
    let written = output::write(output::STDERR, line.as_bytes(), deadline);
    IS_FULL.store(written.is_err(), Ordering::Relaxed);
}

/// Takes every bar off its screen until [`resume`], so that the caller can print there itself.
///
/// Pauses nest. Captured bars then have text to [`read`](super::Progress::read).
pub fn pause() {
    let deadline = Deadline::after(PATIENCE);
    for screen in change_pauses(|pauses| pauses + 1) {
        screen.wait_until_painted(deadline);
    }
}

/// Ends one [`pause`].
pub fn resume() {
    change_pauses(|pauses| pauses.saturating_sub(1));
}

fn change_pauses(change: fn(usize) -> usize) -> Vec<Arc<Screen>> {
    let mut all = screens();
    all.pauses = change(all.pauses);
    let mut redrawn = all.open.clone();
    redrawn.retain(|screen| screen.style != Style::Log);
    redrawn
        .iter()
        .for_each(|screen| screen.pause(all.pauses > 0));
    redrawn
}
