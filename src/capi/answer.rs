//! The C face of `unhang status`, and of the command itself.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use super::boundary::{call, call_or};
use super::pointers::{self, SizedStruct};
use super::status::unhang_status;
use crate::status::{self, Options, Status, Target};
use crate::{Error, cli};

/// Text for a person, with libraries' frames folded.
pub const UNHANG_FORM_TEXT: i32 = 0;
/// Text with every frame of every thread.
pub const UNHANG_FORM_FULL_TEXT: i32 = 1;
/// One JSON object, as `unhang status --json` prints it.
pub const UNHANG_FORM_JSON: i32 = 2;
/// An SVG picture.
pub const UNHANG_FORM_SVG: i32 = 3;

/// Where every rank of a job was when it was asked. It never changes.
pub struct unhang_answer(Status);

/// Options for `unhang_ask`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_ask_options {
    /// The struct's sizeof.
    pub size: usize,
    /// A rank or a launcher on this host. 0 is the caller's own job, or with no guard open the
    /// calling process.
    pub pid: i64,
    /// 1 adds the native frames of running threads on this host. They are sent a signal, so one that
    /// has just entered poll or nanosleep may return early.
    pub native: i64,
    /// From 1,000 to 600,000: sample every rank for this long, to find a slow one. 0 does not. The
    /// caller's own job can be sampled only from another thread than the main one.
    pub sample_ms: i64,
}

// SAFETY: it starts with its size, and holds only numbers, with no padding.
unsafe impl SizedStruct for unhang_ask_options {}

/// Asks a job where every rank is, as `unhang status` does. The other ranks need not call it.
///
/// It waits a few seconds for a rank that does not answer, which is no error. Free `*out` with
/// `unhang_answer_free`. Returns `UNHANG_OK`, `UNHANG_UNAVAILABLE` if `pid` has no job that can be
/// asked, or `UNHANG_INVALID` if it has several or an option is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_ask(
    options: *const unhang_ask_options,
    out: *mut *mut unhang_answer,
) -> unhang_status {
    call(|| {
        // SAFETY: the caller's pointers are NULL or valid.
        let (out, given) = unsafe {
            let out = pointers::new_handle(out, "out")?;
            (out, pointers::read_struct(options, "options")?)
        };
        let wrong = |name, value, cure| Err(Error::invalid(format!("{name} is {value}; {cure}")));
        let options = Options {
            target: match u32::try_from(given.pid) {
                Ok(0) => Target::Own,
                Ok(pid) => Target::Pid(pid),
                Err(_) => return wrong("pid", given.pid, "give the number of a process"),
            },
            native: match given.native {
                0 | 1 => given.native == 1,
                other => return wrong("native", other, "give 0 or 1"),
            },
            sample: match u64::try_from(given.sample_ms).map(Duration::from_millis) {
                Ok(Duration::ZERO) => None,
                Ok(span) if Options::can_sample(span) => Some(span),
                _ => {
                    return wrong(
                        "sample_ms",
                        given.sample_ms,
                        "give from 1000 to 600000, or 0",
                    );
                }
            },
        };
        *out = pointers::into_handle(unhang_answer(status::ask(&options)?));
        Ok(())
    })
}

/// Writes an answer in one of the `UNHANG_FORM_` forms.
///
/// As with snprintf, `buffer` gets what fits and a NUL, and `*length`, if given, the whole length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_answer_write(
    answer: *const unhang_answer,
    form: i32,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> unhang_status {
    call(|| {
        // SAFETY: NULL or a handle.
        let status = &unsafe { pointers::handle(answer, "answer") }?.0;
        let text = match form {
            UNHANG_FORM_TEXT => status.to_text(false),
            UNHANG_FORM_FULL_TEXT => status.to_text(true),
            UNHANG_FORM_JSON => status.to_json(),
            UNHANG_FORM_SVG => status.to_svg(false),
            _ => {
                let why = format!("form is {form}; give one of the UNHANG_FORM_ constants");
                return Err(Error::invalid(why));
            }
        };
        // SAFETY: the caller's pointers are NULL or valid.
        unsafe { pointers::text_out(&text, buffer, capacity, length) }
    })
}

/// Frees an answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_answer_free(answer: *mut unhang_answer) {
    // SAFETY: NULL or a handle that the caller gives up.
    unsafe { pointers::free(answer) }
}

/// Runs the `unhang` command, and returns its exit status. It is for the main function of a
/// binding's own command: it writes to descriptors 1 and 2, and may fork. `run` replaces the process.
///
/// `arguments` are `count` strings, without the program's name. `findings`, which may be NULL, are
/// lines that `doctor` prints after its own. All are only borrowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_command(
    arguments: *const *const c_char,
    count: usize,
    findings: *const c_char,
) -> i32 {
    call_or(2, || {
        let word = |&word: &*const c_char| match word.is_null() {
            true => Err(pointers::null("an argument")),
            // SAFETY: a C string.
            false => Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(word) }.to_bytes()).to_owned()),
        };
        // SAFETY: the caller's pointers are NULL or valid.
        let (words, findings) = unsafe {
            let words = pointers::array(arguments, count, 1 << 20, ["arguments", "count"])?;
            (words, pointers::text(findings).unwrap_or_default())
        };
        let words = words.iter().map(word).collect::<Result<_, _>>()?;
        Ok(cli::main(words, &findings))
    })
}
