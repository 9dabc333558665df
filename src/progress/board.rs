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
use super::screen::{PATIENCE, Place, Screen};
use crate::os::fork::PerProcess;
use crate::os::{output, terminal};
use crate::sync::plain;
use crate::{Deadline, env, text};

#[derive(Default)]
struct Board {
    screens: Vec<Arc<Screen>>,
    pauses: usize,
}

fn board() -> MutexGuard<'static, Board> {
    static BOARD: PerProcess<Mutex<Board>> = PerProcess::new();
    plain::lock(BOARD.get())
}

/// Puts a bar on its screen. It has none if this rank does not draw, or stderr is closed.
pub(super) fn open(mut options: Options, bar: &Arc<Counter>) -> crate::Result<Option<Arc<Screen>>> {
    let Some(role) = options.role() else {
        return Ok(None);
    };
    let Some((place, file)) = locate(std::mem::take(&mut options.output)) else {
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

    let mut board = board();
    board.screens.retain(|screen| screen.is_worth_keeping());
    let same = |screen: &&Arc<Screen>| (screen.place, screen.style) == (place, style);
    let screen = board.screens.iter().find(same).cloned().unwrap_or_else(|| {
        let screen = Screen::new(place, style, board.pauses > 0);
        board.screens.push(screen.clone());
        screen
    });
    screen.open(row, file)?;
    Ok(Some(screen))
}

fn locate(output: Output) -> Option<(Place, Option<File>)> {
    let file = File::from(match output {
        Output::Capture(name) => return Some((Place::Capture(name), None)),
        Output::Descriptor(fd) => fd,
        Output::Stderr => terminal::duplicate(output::STDERR).ok()?,
    });
    let about = file.metadata().ok()?;
    let (device, inode) = (about.dev(), about.ino());
    Some((Place::File { device, inode }, Some(file)))
}

/// Prints a line on stderr, above any bars there, on whichever rank calls it.
///
/// Control characters are spelt out. If stderr stays full for a second, the line is dropped.
pub fn print(message: &str) {
    let line = text::lines(message);
    let stderr = locate(Output::Stderr).map(|(place, _)| place);
    let mut screens = board().screens.clone();
    screens.retain(|screen| Some(screen.place) == stderr);
    if !screens.iter().any(|screen| screen.print(&line)) {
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
    let mut board = board();
    board.pauses = change(board.pauses);
    let mut redrawn = board.screens.clone();
    redrawn.retain(|screen| screen.style != Style::Log);
    redrawn
        .iter()
        .for_each(|screen| screen.pause(board.pauses > 0));
    redrawn
}
