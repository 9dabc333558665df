//! The C face of progress bars.

use std::ffi::c_char;

use super::boundary::{call, call_often, call_or};
use super::pointers::{self, SizedStruct};
use super::rank::{self, unhang_rank_info};
use super::status::{UNHANG_OK, UNHANG_ZERO, unhang_status};
use crate::os::terminal;
use crate::progress::{self, Options, Output, Prefixes, Progress, Show, Style};
use crate::{Error, Result, Status};

/// Rank 0 draws the bar.
pub const UNHANG_SHOW_RANK_ZERO: i32 = 1;
/// Each node's first rank draws the bar, labelled. Where the local rank is unknown, rank 0 does.
pub const UNHANG_SHOW_EACH_NODE: i32 = 2;
/// Every rank draws the bar, labelled.
pub const UNHANG_SHOW_ALL: i32 = 3;
/// No rank draws the bar.
pub const UNHANG_SHOW_NEVER: i32 = 4;

/// Stacked bars, redrawn in place.
pub const UNHANG_STYLE_TERMINAL: i32 = 1;
/// All bars on one line, redrawn with a carriage return alone.
pub const UNHANG_STYLE_NOTEBOOK: i32 = 2;
/// Whole lines at a slow pace, with no escape code.
pub const UNHANG_STYLE_LOG: i32 = 3;

/// Wipe the bar when it closes. In a log it then gets a last line only if it has had another.
pub const UNHANG_PROGRESS_TRANSIENT: u64 = 1;
/// Write large numbers with k, M and G for powers of 1000.
pub const UNHANG_PROGRESS_DECIMAL: u64 = 2;
/// Write large numbers with k, M and G for powers of 1024. It beats `UNHANG_PROGRESS_DECIMAL`.
pub const UNHANG_PROGRESS_BINARY: u64 = 4;
/// Draw with '#' only, as is done anyway on a terminal whose locale is not UTF-8.
pub const UNHANG_PROGRESS_ASCII: u64 = 8;

/// A progress bar.
pub struct unhang_progress(Progress);

/// The options of `unhang_progress_new`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_progress_options {
    /// The struct's sizeof.
    pub size: usize,
    /// The text before the bar. Its control characters are shown, not obeyed.
    pub label: *const c_char,
    /// The count at which the work is done, or 0 if that is unknown.
    pub total: u64,
    /// The count to resume from. It has no part in the rate.
    pub initial: u64,
    /// What is counted; by default "it".
    pub unit: *const c_char,
    /// This process's rank; by default it is detected.
    pub rank: *const unhang_rank_info,
    /// A `UNHANG_SHOW_` value; by default as the variable `UNHANG_PROGRESS` says, or rank 0.
    pub show: i32,
    /// A `UNHANG_STYLE_` value; by default as on a terminal if it is one, and else as in a log.
    pub style: i32,
    /// `UNHANG_PROGRESS_` flags.
    pub flags: u64,
    /// Where to draw; by default stderr. The library takes a copy, so the caller may close it.
    pub descriptor: i32,
    /// The most columns to use; by default the terminal's.
    pub width: u32,
    /// If not 0, nothing is written, and the caller takes the text with `unhang_progress_read`. The
    /// number is the caller's own name for the destination: bars with the same one share it.
    pub capture: u64,
    /// The row on a terminal, with `UNHANG_ZERO` for the top one; by default the first free one.
    pub position: i64,
    /// How many units one count stands for; by default 1.
    pub multiplier: f64,
    /// Show nothing until this long has passed.
    pub delay_ms: i64,
    /// The time between redraws; by default 100, and at least 10.
    pub interval_ms: i64,
    /// The time between a log's lines; by default `UNHANG_PROGRESS_LOG_INTERVAL` seconds, or 30 s.
    pub log_interval_ms: i64,
}

// SAFETY: it starts with its size, has no padding, and its pointers may be NULL.
unsafe impl SizedStruct for unhang_progress_options {}

/// An enum field, or `None` for the default.
fn choice<T: Copy>(given: i32, values: &[(i32, T)], name: &str) -> Result<Option<T>> {
    match values.iter().find(|(number, _)| *number == given) {
        None if given != 0 => Err(Error::invalid(format!(
            "options->{name} is {given}; give 0 or one of the UNHANG_{}_ values",
            name.to_uppercase()
        ))),
        found => Ok(found.map(|&(_, value)| value)),
    }
}

fn output(descriptor: i32, capture: u64) -> Result<Output> {
    match (descriptor, capture) {
        (0, 0) => Ok(Output::Stderr),
        (0, name) => Ok(Output::Capture(name)),
        (_, 0) => terminal::duplicate(descriptor)
            .map(Output::Descriptor)
            .map_err(|why| {
                let status = if terminal::is_closed(&why) {
                    Status::Invalid
                } else {
                    Status::Exhausted
                };
                Error::new(
                    status,
                    format!("options->descriptor is {descriptor}, which cannot be copied: {why}"),
                )
            }),
        _ => Err(Error::invalid(
            "options has both descriptor and capture; set one at most",
        )),
    }
}

fn position(given: i64) -> Result<Option<usize>> {
    match given {
        0 => Ok(None),
        UNHANG_ZERO => Ok(Some(0)),
        _ => usize::try_from(given).map(Some).map_err(|_| {
            Error::invalid(format!(
                "options->position is {given}; give a row above 0, or UNHANG_ZERO"
            ))
        }),
    }
}

unsafe fn read_options(pointer: *const unhang_progress_options) -> Result<Options> {
    // SAFETY: the struct, and each pointer in it, is NULL or valid.
    let (given, label, unit, rank) = unsafe {
        let given = pointers::read_struct(pointer, "options")?;
        (
            given,
            pointers::text(given.label),
            pointers::text(given.unit),
            rank::read(given.rank)?,
        )
    };
    let known = UNHANG_PROGRESS_TRANSIENT
        | UNHANG_PROGRESS_DECIMAL
        | UNHANG_PROGRESS_BINARY
        | UNHANG_PROGRESS_ASCII;
    let flags = pointers::flags(given.flags, known, "options->flags")?;
    let has = |flag| flags & flag != 0;
    let shows = [
        (UNHANG_SHOW_RANK_ZERO, Show::RankZero),
        (UNHANG_SHOW_EACH_NODE, Show::EachNode),
        (UNHANG_SHOW_ALL, Show::All),
        (UNHANG_SHOW_NEVER, Show::Never),
    ];
    let styles = [
        (UNHANG_STYLE_TERMINAL, Style::Terminal),
        (UNHANG_STYLE_NOTEBOOK, Style::Notebook),
        (UNHANG_STYLE_LOG, Style::Log),
    ];
    Ok(Options {
        label: label.unwrap_or_default(),
        total: (given.total != 0).then_some(given.total),
        initial: given.initial,
        unit,
        multiplier: (given.multiplier != 0.0).then_some(given.multiplier),
        prefixes: match (has(UNHANG_PROGRESS_BINARY), has(UNHANG_PROGRESS_DECIMAL)) {
            (true, _) => Prefixes::Binary,
            (_, true) => Prefixes::Decimal,
            _ => Prefixes::None,
        },
        rank,
        show: choice(given.show, &shows, "show")?,
        output: output(given.descriptor, given.capture)?,
        style: choice(given.style, &styles, "style")?,
        position: position(given.position)?,
        width: (given.width != 0).then_some(given.width as usize),
        transient: has(UNHANG_PROGRESS_TRANSIENT),
        ascii: has(UNHANG_PROGRESS_ASCII),
        delay: pointers::limit(given.delay_ms, "options->delay_ms")?.unwrap_or_default(),
        interval: pointers::limit(given.interval_ms, "options->interval_ms")?,
        log_interval: pointers::limit(given.log_interval_ms, "options->log_interval_ms")?,
    })
}

#[inline(always)]
unsafe fn bar<'a>(pointer: *mut unhang_progress) -> Result<&'a Progress> {
    // SAFETY: NULL or a live handle.
    Ok(&unsafe { pointers::handle(pointer, "progress") }?.0)
}

/// Opens a bar, which the caller owns until `unhang_progress_free`.
///
/// On a rank that does not draw, and where stderr is closed, the bar only counts. A wrong variable
/// gives a warning, not an error. The first bar on a destination starts a thread, which ends with the
/// last. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_new(
    options: *const unhang_progress_options,
    progress: *mut *mut unhang_progress,
) -> unhang_status {
    call(|| {
        // SAFETY: each is NULL or valid.
        let (out, options) = unsafe {
            (
                pointers::new_handle(progress, "progress")?,
                read_options(options)?,
            )
        };
        *out = pointers::into_handle(unhang_progress(Progress::new(options)?));
        Ok(())
    })
}

/// Counts work, and never waits for output. NULL is ignored.
///
/// Most callers ignore the result. It is 1 when `unhang_progress_read` has news (captured text, or
/// `UNHANG_FORKED` for an inherited bar) or `unhang_progress_set_line` is due, and else 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_add(progress: *mut unhang_progress, count: u64) -> i32 {
    // SAFETY: NULL or a live handle.
    let progress = unsafe { progress.as_ref() };
    let mut is_due = false;
    call_often(|| {
        is_due = progress.is_some_and(|bar| bar.0.add(count));
        Ok(UNHANG_OK)
    });
    is_due.into()
}

/// The count so far, or 0 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_count(progress: *mut unhang_progress) -> u64 {
    // SAFETY: NULL or a live handle.
    call_or(0, || Ok(unsafe { bar(progress) }?.count()))
}

/// 1 if this rank draws the bar, and else 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_is_shown(progress: *mut unhang_progress) -> i32 {
    // SAFETY: NULL or a live handle.
    call_or(0, || Ok(unsafe { bar(progress) }?.is_shown().into()))
}

/// Moves the count. Before any work has been counted this is a resume, with no part in the rate.
///
/// Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_set_count(
    progress: *mut unhang_progress,
    count: u64,
) -> unhang_status {
    // SAFETY: NULL or a live handle.
    call(|| unsafe { bar(progress) }?.set_count(count))
}

/// Changes the count at which the work is done; 0 is unknown. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_set_total(
    progress: *mut unhang_progress,
    total: u64,
) -> unhang_status {
    // SAFETY: NULL or a live handle.
    call(|| unsafe { bar(progress) }?.set_total((total != 0).then_some(total)))
}

/// Changes the text before the bar. It is copied, and NULL clears it. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_set_label(
    progress: *mut unhang_progress,
    label: *const c_char,
) -> unhang_status {
    // SAFETY: each is NULL or valid.
    call(|| unsafe { bar(progress)?.set_label(&pointers::text(label).unwrap_or_default()) })
}

/// Changes the text after the rate. It is copied, and NULL clears it. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_set_note(
    progress: *mut unhang_progress,
    note: *const c_char,
) -> unhang_status {
    // SAFETY: each is NULL or valid.
    call(|| unsafe { bar(progress)?.set_note(&pointers::text(note).unwrap_or_default()) })
}

/// Shows the caller's own line in place of the library's, or for NULL the library's again.
///
/// It is copied, and cut to the width. An empty one draws nothing, not even a last line, and waits
/// as `unhang_progress_hide` does. `unhang_progress_add` gives 1 whenever the next is due. Returns
/// `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_set_line(
    progress: *mut unhang_progress,
    line: *const c_char,
) -> unhang_status {
    // SAFETY: each is NULL or valid.
    call(|| unsafe { bar(progress)?.set_line(pointers::text(line).as_deref()) })
}

/// Starts again from 0, with a fresh clock. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_reset(progress: *mut unhang_progress) -> unhang_status {
    // SAFETY: NULL or a live handle.
    call(|| unsafe { bar(progress) }?.reset())
}

/// Has the bar redrawn in its turn, though nothing has changed but the time. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_refresh(progress: *mut unhang_progress) -> unhang_status {
    // SAFETY: NULL or a live handle.
    call(|| unsafe { bar(progress) }?.refresh())
}

/// Takes the bar off its screen until it next changes, waiting a second at most. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_hide(progress: *mut unhang_progress) -> unhang_status {
    // SAFETY: NULL or a live handle.
    call(|| unsafe { bar(progress) }?.hide())
}

/// Takes the text that is ready for this bar's `capture` destination, which is often none.
///
/// Call it when `unhang_progress_add` says so, and after any other call, `unhang_progress_close` too.
/// It fills the caller's buffer as `snprintf` does. If `*length` is not below `capacity` the text has
/// been kept, so call again with more room. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_read(
    progress: *mut unhang_progress,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> unhang_status {
    let copy = |text: &mut String| {
        // SAFETY: each is NULL or valid, the buffer for `capacity` bytes.
        unsafe { pointers::text_out(text, buffer, capacity, length) }?;
        if text.len() < capacity {
            text.clear();
        }
        Ok(())
    };
    // SAFETY: NULL or a live handle.
    call(|| unsafe { bar(progress) }?.read_with(copy)?)
}

/// Writes the bar's last line, waiting a second at most. From then on the bar only counts.
///
/// It may be called again, and while other threads use the bar. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_close(progress: *mut unhang_progress) {
    call(|| {
        // SAFETY: NULL or a live handle.
        unsafe { progress.as_ref() }.inspect(|bar| bar.0.close());
        Ok(())
    });
}

/// Closes the bar and frees it. In a forked child it writes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_free(progress: *mut unhang_progress) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(progress) }
}

/// Prints a line on stderr, above any bars there, on whichever rank calls it.
///
/// Control characters are spelt out. If stderr is closed, or stays full for a second, the line is
/// dropped. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_progress_print(message: *const c_char) -> unhang_status {
    call(|| {
        // SAFETY: a C string or NULL.
        progress::print(
            &unsafe { pointers::text(message) }.ok_or_else(|| pointers::null("message"))?,
        );
        Ok(())
    })
}

/// Takes every bar off its screen until `unhang_progress_resume`, so that the caller can print there
/// itself. Pauses nest. It waits a second at most. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_progress_pause() -> unhang_status {
    call(|| {
        progress::pause();
        Ok(())
    })
}

/// Ends one `unhang_progress_pause`, from any thread. Returns `UNHANG_OK`.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_progress_resume() -> unhang_status {
    call(|| {
        progress::resume();
        Ok(())
    })
}
