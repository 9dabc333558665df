//! The `unhang` command, once, for the native program and for Python's.
//!
//! It exits with 0 if it has an answer, with 1 if it has none, and with 2 for a wrong argument. It
//! may import anything but `capi`.

mod doctor;
mod program;
mod run;
mod status;

use std::ffi::OsString;

use lexopt::{Arg, Parser};

use crate::os::output;
use crate::{Deadline, text};

const USAGE: &str = "\
usage: unhang run PROGRAM [ARGS...]   run a program under the guard
       unhang status [OPTIONS]        show where every rank of a running job is
       unhang doctor                  show what unhang finds on this machine
       unhang --version

`unhang COMMAND --help` says more.";

const STDOUT: i32 = 1;

/// Why a command has no answer.
enum Refusal {
    Usage(lexopt::Error, &'static str),
    Failure(String),
}

/// Runs the command line, less the program's name, and gives the exit status. `doctor` prints
/// `findings` after its own.
pub fn main(arguments: Vec<OsString>, findings: &str) -> i32 {
    let mut parser = Parser::from_args(arguments);
    let outcome = match parser.next() {
        Ok(Some(Arg::Value(name))) if name == "run" => {
            run::run(parser.raw_args().into_iter().flatten().collect())
        }
        Ok(Some(Arg::Value(name))) if name == "status" => status::run(&mut parser),
        Ok(Some(Arg::Value(name))) if name == "doctor" => doctor::run(&mut parser, findings),
        Ok(Some(Arg::Long("help") | Arg::Short('h'))) => print(&format!("{USAGE}\n")),
        Ok(Some(Arg::Long("version"))) => print(&format!("unhang {}\n", env!("CARGO_PKG_VERSION"))),
        Ok(Some(other)) => Err(Refusal::Usage(other.unexpected(), USAGE)),
        Ok(None) => Err(Refusal::Usage("a command is missing".into(), USAGE)),
        Err(why) => Err(Refusal::Usage(why, USAGE)),
    };
    outcome.unwrap_or_else(|refusal| match refusal {
        Refusal::Usage(why, usage) => {
            output::warn(&format!("{}\n{usage}", text::one_line(&why.to_string())));
            2
        }
        Refusal::Failure(why) => {
            output::warn(&why);
            1
        }
    })
}

/// A reader that has seen enough, as `head` has, is no failure.
fn print(text: &str) -> Result<i32, Refusal> {
    match output::write(STDOUT, text.as_bytes(), Deadline::Never) {
        Err(why) if why.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Refusal::Failure(format!("cannot write the answer: {why}")))
        }
        _ => Ok(0),
    }
}
