//! A stack as a few short phrases: the user's frames, and the call by which they enter a library.
//!
//! The phrases are not escaped.

use crate::inspect::{Frame, Language, Stack};

/// Decorators, whose names tell nothing.
const WRAPPERS: [&str; 5] = [
    "wrapper",
    "wrapped",
    "inner",
    "decorate_context",
    "__call__",
];
const INTERPRETER: [&str; 5] = ["python", "libpython", "libc.so", "libc-2", "libpthread"];
/// How many frames to show of a stack that has none of the user's.
const INNERMOST: usize = 3;
pub const FOLD: &str = "...";

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Outermost first. With `is_full`, every frame, with its whole path.
pub fn phrases(stack: &Stack, is_full: bool) -> Vec<String> {
    let frames = &stack.frames;
    let is_own = |frame: &Frame| !frame.is_library;
    let own = frames
        .iter()
        .position(is_own)
        .zip(frames.iter().rposition(is_own));
    let in_python = frames
        .iter()
        .rposition(|it| it.language == Language::Python);
    let shown = match own {
        _ if is_full => 0..frames.len(),
        Some((first, last)) => first..last + 1,
        None => {
            let end = in_python.map_or(frames.len(), |last| last + 1);
            end.saturating_sub(INNERMOST)..end
        }
    };
    let mut phrases = Vec::new();
    if stack.lacks_outer_frames && (is_full || frames.first().is_some_and(is_own)) {
        phrases.push("[outer frames are missing]".to_owned());
    }
    for (index, frame) in frames.iter().enumerate() {
        if let Some(cut) = stack.cut.filter(|cut| cut.at as usize == index) {
            phrases.push(format!("[{} frames are cut]", cut.frames));
        }
        if shown.contains(&index) {
            phrases.push(match is_full || own.is_none() || is_own(frame) {
                true => phrase(frame, is_full),
                false => FOLD.to_owned(),
            });
        }
    }
    let mut called = frames[shown.end..].iter().filter(|_| own.is_some());
    phrases.extend(
        called
            .find(|it| tells(it, in_python.is_some()))
            .map(|it| it.function.clone()),
    );
    phrases.extend(
        stack
            .is_torn
            .then(|| "[inner frames kept changing]".to_owned()),
    );
    let once = |run: &[String]| match run {
        [first, _, ..] if first != FOLD => format!("{first} ({} times)", run.len()),
        _ => run[0].clone(),
    };
    phrases.chunk_by(PartialEq::eq).map(once).collect()
}

fn phrase(frame: &Frame, is_full: bool) -> String {
    let place = |path| if is_full { path } else { file_name(path) };
    let function = &frame.function;
    match (frame.file.as_deref(), frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{}:{line} {function}", place(file)),
        (Some(file), None, _) => format!("{} {function}", place(file)),
        (None, _, Some(module)) if is_full || frame.is_library || function.starts_with("0x") => {
            format!("{function} in {}", place(module))
        }
        (None, ..) => function.clone(),
    }
}

/// Such as "train.py:27 in load".
pub fn place(frame: &Frame) -> String {
    match frame.file.as_deref().zip(frame.line) {
        Some((file, line)) => format!("{}:{line} in {}", file_name(file), frame.function),
        None => phrase(frame, false),
    }
}

/// The innermost line of Python and the innermost native function, the user's own where there is one.
pub fn innermost_places(frames: &[Frame]) -> [Option<&Frame>; 2] {
    let of = |language| {
        frames
            .iter()
            .rev()
            .filter(move |it| it.language == language)
    };
    let own = |language| of(language).find(|it| !it.is_library);
    let python = own(Language::Python).or(of(Language::Python).next());
    let library =
        || of(Language::Native).find(|it| it.module.is_some() && tells(it, python.is_some()));
    [python, own(Language::Native).or_else(library)]
}

/// Whether a person would know this library function as the one that was called.
fn tells(frame: &Frame, is_under_python: bool) -> bool {
    let name = frame.function.as_str();
    let module = file_name(frame.module.as_deref().unwrap_or_default());
    let is_private = name.starts_with('_') && !name.ends_with("__");
    let is_interpreter = is_under_python && INTERPRETER.iter().any(|it| module.starts_with(it));
    !(is_private || is_interpreter || name.starts_with("0x") || WRAPPERS.contains(&name))
}
