//! Writes the guard's words to stderr and to files. Nothing here blocks its caller.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use super::executor::Executor;
use super::member::{Flush, PrintStacks};
use crate::os::{output, process};
use crate::{Deadline, file, text};

const WRITE_PATIENCE: Duration = Duration::from_secs(10);
const READ_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Output {
    printer: Executor,
    filer: Executor,
    stack_printer: Executor,
}

impl Output {
    pub fn new() -> Self {
        let [printer, filer, stack_printer] =
            ["unhang-print", "unhang-file", "unhang-stacks"].map(Executor::new);
        Self {
            printer,
            filer,
            stack_printer,
        }
    }

    pub fn is_written(&self) -> bool {
        self.printer.is_idle() && self.filer.is_idle()
    }

    pub fn say(&self, scope: Option<&str>, message: &str) {
        let scope = scope
            .map(|scope| format!("within {scope}: "))
            .unwrap_or_default();
        let line = format!("unhang: {scope}{}\n", text::lines(message.trim_end()));
        self.printer.push_essential(move || {
            let _ = output::write(
                output::STDERR,
                line.as_bytes(),
                Deadline::after(WRITE_PATIENCE),
            );
        });
    }

    /// Counts what was said as unwritten until the launcher has read it.
    pub fn hand_to_launcher(&self) {
        let (deadline, printer) = (Deadline::after(READ_PATIENCE), self.printer.clone());
        self.printer.push(move || {
            // No event tells of an empty pipe. Later words must not wait, as the end may be near.
            while output::has_unread(output::STDERR)
                && !deadline.has_passed()
                && !printer.has_backlog()
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
    }

    pub fn write(&self, path: PathBuf, contents: Value) {
        self.filer.push_essential(move || {
            let _ = path
                .parent()
                .filter(|parent| !parent.exists())
                .map(std::fs::create_dir_all);
            if let Err(why) = file::replace(&path, format!("{contents:#}\n").as_bytes(), 0o644) {
                output::warn(&format!("cannot write {path:?}: {why}"));
            }
        });
    }

    pub fn print_stacks(&self, print_stacks: PrintStacks, patience: Duration) {
        if self.stack_printer.is_idle() {
            let printer = self.printer.clone();
            self.stack_printer.push(move || {
                printer.drain(Deadline::after(patience));
                print_stacks(false);
            });
        }
    }

    /// The last output of a process that is about to be ended, after `patience` at most.
    pub fn close(
        &self,
        flush: Option<Flush>,
        print_stacks: Option<PrintStacks>,
        patience: Duration,
    ) {
        self.printer
            .push(crate::registry::uncollected::print_uncollected);
        self.filer.push(move || {
            process::flush_stdio();
            flush.inspect(|flush| flush());
        });
        // Reading another thread's stack can crash, so it comes after all that matters.
        if let Some(print_stacks) = print_stacks {
            let filer = self.filer.clone();
            self.printer.push(move || {
                filer.drain(Deadline::after(patience / 4));
                print_stacks(true);
            });
        }
    }

    /// Writes on this thread what no other could be had for. Call it with no lock held.
    pub fn write_stranded(&self) {
        self.printer.run_stranded();
        self.filer.run_stranded();
    }

    pub fn wait_until_printed(&self, deadline: Deadline) {
        self.printer.drain(deadline);
    }

    pub fn wait_until_filed(&self, deadline: Deadline) {
        self.filer.drain(deadline);
    }

    pub fn executors(&self) -> [Executor; 3] {
        [&self.printer, &self.filer, &self.stack_printer].map(Clone::clone)
    }
}
