//! `unhang doctor`: what unhang finds on this machine.
//!
//! A launcher or the CUDA driver can hang or crash, so each is asked in a child process with a
//! time limit.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use lexopt::{Arg, Parser};

use super::{Refusal, print};
use crate::os::{isolated, loader, process};
use crate::rank::{self, Rank};
use crate::{cuda, text};

const USAGE: &str = "\
usage: unhang doctor

Shows the version, the library's path, the rank and the variables that gave it, and what is found
of MPI and CUDA. Python's command adds torch, and the functions that unhang changes. Run it under
your launcher to check ranks.";

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// The status is 1 if a rank variable is wrong.
pub fn run(parser: &mut Parser, more: &str) -> Result<i32, Refusal> {
    match parser.next().map_err(|why| Refusal::Usage(why, USAGE))? {
        Some(Arg::Long("help") | Arg::Short('h')) => return print(&format!("{USAGE}\n")),
        Some(other) => return Err(Refusal::Usage(other.unexpected(), USAGE)),
        None => {}
    }
    let rank = rank::detect();
    let library = loader::own_path().and_then(|path| path.canonicalize().ok());
    let findings = [
        ("unhang", env!("CARGO_PKG_VERSION").into()),
        ("library", library.unwrap_or_default().display().to_string()),
        ("host", process::host_name()),
        (
            "rank",
            rank.as_ref()
                .map_or_else(|why| format!("wrong: {why}"), describe),
        ),
        ("variables", variables()),
        ("MPI", mpi()),
        ("CUDA", first_numbered_line(cuda::describe_driver)),
    ];
    let line = |(name, found): (&str, String)| format!("{name:<10} {}\n", text::one_line(&found));
    // One write, so that ranks which share a terminal do not mix their lines.
    print(&(findings.map(line).concat() + &text::lines(more)))?;
    Ok(rank.is_err().into())
}

fn describe(found: &Rank) -> String {
    let known = |number: Option<u32>, or: &str| number.map_or(or.into(), |it| it.to_string());
    let (size, local) = (found.world_size, found.local_rank);
    let source = match found.source.as_str() {
        "" => "as no launcher's variables are set".to_owned(),
        names => format!("from {names}"),
    };
    let (size, local) = (known(size, "an unknown number"), known(local, "unknown"));
    format!("{} of {size}, local rank {local}, {source}", found.rank)
}

fn variables() -> String {
    let show = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        name.starts_with("UNHANG_")
            .then(|| match name.to_uppercase().contains("SEC") {
                true => format!("{name}=(not shown)"),
                false => format!("{name}='{value}'"),
            })
    };
    let mut ours: Vec<_> = std::env::vars_os().filter_map(show).collect();
    ours.sort();
    let all = ours.into_iter().reduce(|all, next| all + " " + &next);
    all.unwrap_or("no UNHANG_ variable is set".into())
}

fn mpi() -> String {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let is_program = |path: &PathBuf| {
        (path.metadata()).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let find = |name| {
        std::env::split_paths(&folders)
            .map(|it| it.join(name))
            .find(is_program)
    };
    let Some(launcher) = find("mpirun").or_else(|| find("mpiexec")) else {
        return "no mpirun or mpiexec on PATH".into();
    };
    let ask = || {
        format!(
            "cannot be run: {}",
            Command::new(&launcher).arg("--version").exec()
        )
    };
    format!("{} ({})", first_numbered_line(ask), launcher.display())
}

/// Of all that `ask` prints or gives, or else why there is none.
fn first_numbered_line(ask: impl FnOnce() -> String) -> String {
    match isolated::run(ask, TIME_LIMIT) {
        Err(why) => format!("cannot be run: {why}"),
        Ok((None, _)) => format!("no answer within {}", text::in_seconds(TIME_LIMIT)),
        Ok((Some(end), output)) if !end.success() => {
            let last = output.trim().lines().next_back().unwrap_or_default();
            format!("failed with {end}: {last}")
        }
        Ok((_, output)) => {
            let line = output.lines().find(|line| line.contains(char::is_numeric));
            let words = line.unwrap_or("no version given").split_whitespace();
            words.collect::<Vec<_>>().join(" ")
        }
    }
}
