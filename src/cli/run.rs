//! `unhang run`: becomes the program, with the guard loaded into it. Python runs a script itself.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{Refusal, print, program};
use crate::os::{exec, loader, output};
use crate::{guard, rank, text};

const USAGE: &str = "\
usage: unhang run PROGRAM [ARGS...]
       mpirun [OPTIONS] unhang run PROGRAM [ARGS...]

Runs an unchanged program under the guard. When one rank fails, every rank says why and exits.
A Python script, or -m MODULE, goes to `python3 -m unhang run`.
The limits come from the environment: UNHANG_GRACE, UNHANG_DEADLINE and others.";

/// Python's command puts it first, and gets [`LEFT_TO_PYTHON`] for whatever it should run itself.
const FROM_PYTHON: &str = "--unless-python";
const LEFT_TO_PYTHON: i32 = -1;
const PRELOAD: &str = "libunhang-run.so";

pub fn run(mut words: Vec<OsString>) -> Result<i32, Refusal> {
    let is_from_python = words.first().is_some_and(|word| word == FROM_PYTHON);
    words.drain(..usize::from(is_from_python));
    let skipped = usize::from(words.first().is_some_and(|word| word == "--"));
    let name = words.get(skipped).cloned().unwrap_or_default();
    let is_option = skipped == 0 && name.as_bytes().starts_with(b"-");
    let path = program::locate(&name).filter(|_| !is_option);
    let why = match path {
        Some(path) if program::is_native(&path) => become_guarded(&path, words.split_off(skipped)),
        _ if is_from_python => return Ok(LEFT_TO_PYTHON),
        _ if is_option && (name == "--help" || name == "-h") => {
            return print(&format!("{USAGE}\n"));
        }
        _ if name.is_empty() => return Err(Refusal::Usage("a program is missing".into(), USAGE)),
        None if !is_option => {
            format!("cannot find {name:?}; give the path of a program or a script")
        }
        _ => become_python(words),
    };
    output::warn(&text::one_line(&why));
    Ok(2)
}

fn entry(name: impl AsRef<OsStr>, value: &OsStr) -> OsString {
    [name.as_ref(), value].join(OsStr::new("="))
}

fn environment() -> Vec<OsString> {
    let variables = std::env::vars_os();
    variables.map(|(name, value)| entry(name, &value)).collect()
}

/// Each of these gives why it has returned.
fn become_python(words: Vec<OsString>) -> String {
    let Some(python) = program::locate("python3".as_ref()) else {
        return "a Python script needs python3 on PATH, with the unhang package".into();
    };
    let start = [
        python.as_os_str(),
        "-m".as_ref(),
        "unhang".as_ref(),
        "run".as_ref(),
    ];
    let words = start.into_iter().map(OsString::from).chain(words).collect();
    let why = exec::replace(&python, words, environment());
    format!("cannot run {python:?}: {why}")
}

fn become_guarded(path: &Path, words: Vec<OsString>) -> String {
    match guarded_environment(path) {
        Ok(variables) => format!(
            "cannot run {path:?}: {}",
            exec::replace(path, words, variables)
        ),
        Err(why) => why,
    }
}

fn guarded_environment(path: &Path) -> Result<Vec<OsString>, String> {
    let mut variables = environment();
    if guard::is_disabled().map_err(|why| why.to_string())? {
        return Ok(variables);
    }
    let library = loader::own_path().unwrap_or_default();
    let preload = std::path::absolute(library.with_file_name(PRELOAD)).unwrap_or_default();
    let has = |bytes: &[u8]| (preload.as_os_str().as_bytes().iter()).any(|it| bytes.contains(it));
    if !preload.is_file() {
        return Err(format!("{preload:?} is missing; install unhang again"));
    } else if has(b":;") {
        return Err(format!(
            "the loader cannot be given {preload:?}; install unhang in a path with no : or ;"
        ));
    }
    let needs = program::examine(path, &preload).map_err(|why| format!("{path:?} {why}"))?;
    if needs.has_static_mpi {
        output::warn(&format!(
            "{path:?} has MPI linked statically, so each rank is guarded alone; to guard the job, \
             link the shared MPI"
        ));
    }
    if needs.may_start_another
        && rank::detect().is_ok_and(|it| it.rank == 0 && it.world_size > Some(1))
    {
        output::warn(&format!(
            "the guard does not reach a program that {path:?} starts; put `unhang run` straight before the trainer"
        ));
    }
    let mut libraries: Vec<_> = needs.first_library.iter().map(OsStr::new).collect();
    // LD_PRELOAD takes a blank for a separator too.
    match preload.parent().filter(|_| has(b" ")) {
        Some(folder) => {
            extend(&mut variables, "LD_LIBRARY_PATH", &[folder.as_ref()]);
            libraries.push(PRELOAD.as_ref());
        }
        None => libraries.push(preload.as_ref()),
    }
    extend(&mut variables, "LD_PRELOAD", &libraries);
    Ok(variables)
}

/// Adds to a list of the loader's, and leaves its entry where bindings/command/preload.c restores it.
fn extend(variables: &mut Vec<OsString>, name: &str, more: &[&OsStr]) {
    let earlier = std::env::var_os(name);
    let list = earlier.as_deref().filter(|it| !it.is_empty()).into_iter();
    let list: Vec<_> = list.chain(more.iter().copied()).collect();
    let saved = earlier
        .as_ref()
        .map(|it| entry(name, it))
        .unwrap_or_default();
    variables.retain(|it| *it != saved);
    variables.push(entry(name, &list.join(OsStr::new(":"))));
    variables.push(entry(format!("_UNHANG_{name}"), &saved));
}
