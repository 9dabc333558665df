//! Puts the guard's words where people and programs look: stderr, torchrun's error file, and the
//! JSON report. Nothing here blocks its caller.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::lane::Lane;
use super::{cause, settings};
use crate::lifeline::Cause;
use crate::os::output;
use crate::os::poll::Waker;
use crate::{Deadline, file, text};

const REPORT_VERSION: u32 = 1;
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
/// torchrun blames the smallest timestamp in whole seconds, and stamps a lost rank when it sees it.
const FOLLOWER_DELAY_S: u64 = 3;

pub struct Reporter {
    pub printer: Lane,
    pub filer: Lane,
    pub report_path: Option<PathBuf>,
}

impl Reporter {
    pub fn new(waker: &Arc<Waker>) -> Self {
        Self {
            printer: Lane::new("unhang-print", waker),
            filer: Lane::new("unhang-file", waker),
            report_path: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.printer.is_idle() && self.filer.is_idle()
    }

    pub fn say(&self, message: &str) {
        let line = format!("unhang: {}\n", text::lines(message.trim_end()));
        self.printer.push_or_run(move || {
            drop(output::write(
                output::STDERR,
                line.as_bytes(),
                Deadline::after(WRITE_PATIENCE),
            ))
        });
    }

    pub fn write_error_file(&self, cause: &Cause, rank: u32) {
        let Some(path) = settings::path(&None, "TORCHELASTIC_ERROR_FILE") else {
            return;
        };
        let seconds = cause.time_us / 1_000_000;
        let timestamp = if cause.was_raised_by(rank) {
            seconds
        } else {
            seconds.max(cause::now_us() / 1_000_000) + FOLLOWER_DELAY_S
        };
        let stack = format!("{}\n{}", cause.summary(), text::lines(&cause.traceback));
        let extra = json!({"py_callstack": stack, "timestamp": timestamp.to_string()});
        self.write(
            path,
            json!({"message": {"message": cause.summary(), "extraInfo": extra}}),
        );
    }

    pub fn write_report(&self, cause: &Cause, world_size: Option<u32>) {
        if let Some(path) = &self.report_path {
            self.write(path.clone(), report(cause, world_size));
        }
    }

    fn write(&self, path: PathBuf, contents: Value) {
        self.filer.push_or_run(move || {
            let _ = path
                .parent()
                .filter(|parent| !parent.exists())
                .map(std::fs::create_dir_all);
            if let Err(why) = file::replace(
                Path::new(&path),
                format!("{contents:#}\n").as_bytes(),
                0o644,
            ) {
                output::warn(&format!("cannot write {path:?}: {why}"));
            }
        });
    }
}

/// A stored format: fields may be added, but none may go or change its meaning.
pub fn report(cause: &Cause, world_size: Option<u32>) -> Value {
    json!({
        "version": REPORT_VERSION,
        "kind": cause.kind,
        "rank": cause.rank,
        "host": cause.host,
        "step": cause.step,
        "message": cause.message,
        "traceback": cause.traceback,
        "summary": cause.summary(),
        "time": cause.time_us as f64 / 1e6,
        "reported_by": cause.reporter,
        "world_size": world_size,
    })
}
