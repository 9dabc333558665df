//! This process's own stacks in words, as Python's tracebacks have them, for reports that stay local.
//!
//! Each line that it gives starts with a line break. It may import `inspect` and `text`.

use std::fmt::Write;

use crate::inspect::{self, Frame, Language, Native, Options, Thread};
use crate::text::one_line;

/// Where those of the threads with these ids are that have work, each under the name of its job.
pub fn of_jobs(ids: &[u32]) -> String {
    let is_at_work = |thread: &&Thread| {
        ids.contains(&thread.id)
            && (thread.waits_for.is_none() || thread.waits_for != thread.works_for)
    };
    let snapshot = inspect::snapshot(&Options::default());
    let busy = snapshot.threads.iter().filter(is_at_work);
    grouped(busy.map(job))
}

/// Every thread's Python frames, with no help from the interpreter.
pub fn of_python() -> String {
    let options = Options {
        native: Native::None,
        ..Options::default()
    };
    let snapshot = inspect::snapshot(&options);
    let in_python = (snapshot.threads.iter()).filter(|it| !it.stack.frames.is_empty());
    grouped(in_python.map(|it| (&it.name, format!(":{}", lines(&it.stack.frames)))))
}

/// Threads that are in the same place share an entry.
fn grouped<'a>(threads: impl Iterator<Item = (&'a String, String)>) -> String {
    let mut places = Vec::<(String, String)>::new();
    for (name, place) in threads {
        let name = format!("'{}'", one_line(name));
        match places.iter_mut().find(|(_, known)| *known == place) {
            Some((names, _)) => _ = write!(names, ", {name}"),
            None => places.push((name, place)),
        }
    }
    let entry = |(names, place)| format!("\nThread {names}{place}");
    places.into_iter().map(entry).collect()
}

fn job(thread: &Thread) -> (&String, String) {
    let frames = thread.stack.frames.iter();
    // A job that is a library's function, such as `time.sleep`, may have no frame but such.
    let is_telling = |it: &&Frame| !it.is_library || it.language == Language::Python;
    let mut shown: Vec<_> = frames.clone().filter(is_telling).collect();
    let plumbing = shown.iter().take_while(|it| inspect::is_plumbing(it));
    shown.drain(..plumbing.count());
    let mut text = (shown.first()).map_or(String::new(), |it| {
        format!(" runs {}", one_line(&it.function))
    });
    if shown.is_empty() {
        shown = frames.filter(|it| !inspect::is_plumbing(it)).collect();
    }
    let wait = match (&thread.waits_for, &thread.sleeps_in) {
        (Some(stage), _) => format!("waits for {} {:?}", stage.kind, stage.name),
        (None, Some(call)) => match &call.file {
            Some(file) => format!("is in {}() of {}", call.name, one_line(file)),
            None => format!("is in {}()", call.name),
        },
        (None, None) => "is running".to_owned(),
    };
    let joint = if text.is_empty() { "" } else { ", and" };
    _ = write!(text, "{joint} {wait}:{}", lines(shown));
    (&thread.name, text)
}

fn lines<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> String {
    let line = |frame: &Frame| {
        let file = frame.file.as_ref().or(frame.module.as_ref());
        let number = frame.line.map(|it| format!(", line {it}"));
        format!(
            "\n  File \"{}\"{}, in {}",
            one_line(file.map_or("?", String::as_str)),
            number.unwrap_or_default(),
            one_line(&frame.function)
        )
    };
    frames.into_iter().map(line).collect()
}
