//! `unhang status`: its arguments, and where its answer goes.

use std::path::PathBuf;
use std::time::Duration;

use lexopt::{Arg, Parser};

use super::{Refusal, print};
use crate::file;
use crate::status::{self, Options, Target};

const USAGE: &str = "\
usage: unhang status [--pid PID] [--seconds N] [--full] [--native] [--json] [--svg FILE]

Shows where every rank of your guarded job is, the odd ones first. Type it on any of its hosts.

  --pid PID    the job of that rank, or of the ranks under that launcher
  --seconds N  sample every rank for N seconds, to find a slow one; try 10
  --full       libraries' frames and threads too, with whole paths
  --native     native frames of running threads too, on this host; it sends them a signal
  --json       print JSON, for a script
  --svg FILE   also draw the stacks as a picture that a browser opens";

#[derive(Default)]
struct Arguments {
    options: Options,
    is_full: bool,
    is_json: bool,
    picture: Option<PathBuf>,
}

/// `None` asks for help.
fn parse(parser: &mut Parser) -> Result<Option<Arguments>, lexopt::Error> {
    let mut given = Arguments::default();
    given.options.target = Target::Only;
    while let Some(argument) = parser.next()? {
        match argument {
            Arg::Long("pid") => {
                let text = parser.value()?;
                let pid = text.to_str().and_then(|text| text.parse().ok());
                let wrong = || format!("--pid is {text:?}; give the number of a process");
                given.options.target = Target::Pid(pid.filter(|&it| it > 0).ok_or_else(wrong)?);
            }
            Arg::Long("seconds") => {
                let text = parser.value()?;
                let seconds = text.to_str().and_then(|text| text.parse().ok());
                let span = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
                let wrong = || format!("--seconds is {text:?}; give a number from 1 to 600");
                let span = span.filter(|&it| Options::can_sample(it));
                given.options.sample = Some(span.ok_or_else(wrong)?);
            }
            Arg::Long("full") => given.is_full = true,
            Arg::Long("native") => given.options.native = true,
            Arg::Long("json") => given.is_json = true,
            Arg::Long("svg") => given.picture = Some(parser.value()?.into()),
            Arg::Long("help") | Arg::Short('h') => return Ok(None),
            other => return Err(other.unexpected()),
        }
    }
    Ok(Some(given))
}

pub fn run(parser: &mut Parser) -> Result<i32, Refusal> {
    let Some(given) = parse(parser).map_err(|why| Refusal::Usage(why, USAGE))? else {
        return print(&format!("{USAGE}\n"));
    };
    let status = status::ask(&given.options).map_err(|why| Refusal::Failure(why.to_string()))?;
    let written = given.picture.map_or(Ok(()), |path| {
        file::replace(&path, status.to_svg(given.is_full).as_bytes(), 0o644)
            .map_err(|why| Refusal::Failure(format!("cannot write {path:?}: {why}")))
    });
    let printed = print(&match given.is_json {
        true => status.to_json() + "\n",
        false => status.to_text(given.is_full),
    });
    written.and(printed)
}
