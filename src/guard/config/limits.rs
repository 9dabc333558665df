//! The guard's time limits. An argument beats an `UNHANG_` variable, which beats the default.

use std::time::Duration;

use super::options::{OnDeadline, Options};
use crate::os::python::Python;
use crate::{Error, Result, env};

const FIRST_LOOK: Duration = Duration::from_secs(5);
const EARLIEST_LOOK: Duration = Duration::from_millis(500);
const LAST_OUTPUT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub grace: Duration,
    pub deadline: Duration,
    pub protect: Duration,
    pub stall_report: Duration,
    /// How long ranks may wait for one that does nothing. A `stall_report` that is given replaces it.
    pub absence_report: Duration,
    pub is_stall_report_given: bool,
    pub stall_timeout: Duration,
    /// How long a job may be in a proven mismatch or deadlock.
    pub deadlock: Duration,
    pub finish_report: Duration,
    pub finish_timeout: Duration,
    pub join: Duration,
    pub unreachable: Duration,
    /// How long a failure waits for every rank to print it.
    pub notice: Duration,
    /// How long rank 0 waits for every rank's answer to a stop signal.
    pub agree: Duration,
    /// How long a rank that fails at start-up stays for ranks that have yet to come.
    pub startup_notice: Duration,
    /// How long a signal that may end the process waits to be explained. Zero is for no handler.
    pub last_words: Duration,
    pub may_exit: bool,
    /// Whether another rank's failure at start-up ends this one. `None` leaves it to the launcher.
    pub ends_at_startup: Option<bool>,
    /// Whether the launcher's end fails the job.
    pub ends_orphans: bool,
    pub save_when_stuck: bool,
    /// Whether SIGTERM and SIGHUP get a handler where the program has none.
    pub names_senders: bool,
    /// Whether the `abort` hook gives the whole job the status of the rank that failed.
    pub abort_ends_job: bool,
}

impl Default for Limits {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self {
            grace: seconds(1),
            deadline: seconds(10),
            protect: seconds(600),
            stall_report: seconds(300),
            absence_report: seconds(30),
            is_stall_report_given: false,
            stall_timeout: Duration::MAX,
            deadlock: seconds(30),
            finish_report: seconds(60),
            finish_timeout: seconds(600),
            join: seconds(3),
            unreachable: seconds(60),
            notice: seconds(1),
            agree: seconds(5),
            startup_notice: seconds(30),
            last_words: Duration::from_millis(150),
            may_exit: true,
            ends_at_startup: None,
            ends_orphans: false,
            save_when_stuck: false,
            names_senders: false,
            abort_ends_job: false,
        }
    }
}

impl Limits {
    /// How long the last message, the flush and the stacks get before the process ends without them.
    pub fn last_output(&self) -> Duration {
        self.last_words.max(LAST_OUTPUT)
    }

    /// Each limit with its variable, and what `options` gives for it.
    fn each(&mut self, options: &Options) -> [(&mut Duration, &'static str, Option<Duration>); 14] {
        [
            (&mut self.grace, "UNHANG_GRACE", options.grace),
            (&mut self.deadline, "UNHANG_DEADLINE", options.deadline),
            (&mut self.protect, "UNHANG_PROTECT", options.protect),
            (
                &mut self.stall_report,
                "UNHANG_STALL_REPORT",
                options.stall_report,
            ),
            (
                &mut self.stall_timeout,
                "UNHANG_STALL_TIMEOUT",
                options.stall_timeout,
            ),
            (
                &mut self.finish_report,
                "UNHANG_FINISH_REPORT",
                options.finish_report,
            ),
            (
                &mut self.finish_timeout,
                "UNHANG_FINISH_TIMEOUT",
                options.finish_timeout,
            ),
            (&mut self.deadlock, "UNHANG_DEADLOCK", None),
            (&mut self.join, "UNHANG_JOIN", options.join),
            (
                &mut self.unreachable,
                "UNHANG_UNREACHABLE",
                options.unreachable,
            ),
            (&mut self.notice, "UNHANG_NOTICE", None),
            (&mut self.agree, "UNHANG_AGREE", None),
            (&mut self.startup_notice, "UNHANG_STARTUP_NOTICE", None),
            (&mut self.last_words, "UNHANG_LAST_WORDS", None),
        ]
    }

    pub fn from_variables(options: &Options) -> Result<Self> {
        let mut limits = Self::default();
        for (limit, name, argument) in limits.each(options) {
            if let Some(text) = env::variable(name).filter(|_| argument.is_none()) {
                *limit = parse_duration(&text).ok_or_else(|| {
                    Error::invalid(format!("{name} is {text:?}; give seconds, a number with ms, s, m or h, or \"forever\""))
                })?;
            }
        }
        limits.is_stall_report_given = env::variable("UNHANG_STALL_REPORT").is_some();
        if options.on_deadline.is_none() {
            limits.may_exit = says_exit("UNHANG_ON_DEADLINE")?.unwrap_or(!options.interactive);
        }
        limits.ends_at_startup = says_exit("UNHANG_ON_STARTUP_FAILURE")?;
        limits.ends_orphans = says_exit("UNHANG_ON_ORPHAN")? == Some(true);
        limits.save_when_stuck = is_on("UNHANG_SAVE_WHEN_STUCK")?;
        // Native code would see that handler, and act on it. Python's `signal` keeps its own list.
        limits.names_senders = match env::variable("UNHANG_NAME_SENDERS") {
            Some(_) => is_on("UNHANG_NAME_SENDERS")?,
            None => Python::running().is_some(),
        };
        Ok(limits.overridden(options))
    }

    /// How long no rank may advance before the job is first examined.
    pub fn first_look(&self) -> Duration {
        self.deadlock
            .min(self.absence_report)
            .clamp(EARLIEST_LOOK, FIRST_LOOK)
    }

    /// These limits, but for those that `options` gives.
    pub fn overridden(mut self, options: &Options) -> Self {
        for (limit, _, argument) in self.each(options) {
            *limit = argument.unwrap_or(*limit);
        }
        self.may_exit = options
            .on_deadline
            .map_or(self.may_exit, |choice| choice == OnDeadline::Exit);
        self.is_stall_report_given |= options.stall_report.is_some();
        self.save_when_stuck |= options.save_when_stuck;
        self.abort_ends_job |= options.abort_ends_job;
        // No healthy job could run under a zero for these, so it means what people mean by it: off.
        let Self {
            stall_report,
            stall_timeout,
            deadlock,
            finish_report,
            finish_timeout,
            unreachable,
            ..
        } = &mut self;
        for limit in [
            stall_report,
            stall_timeout,
            deadlock,
            finish_report,
            finish_timeout,
            unreachable,
        ] {
            *limit = if limit.is_zero() {
                Duration::MAX
            } else {
                *limit
            };
        }
        // It is what "off" reads as, and no death should wait for ever.
        if self.last_words == Duration::MAX {
            self.last_words = Duration::ZERO;
        }
        if self.is_stall_report_given {
            self.absence_report = self.stall_report;
        }
        self
    }
}

/// Whether the variable says "exit", or else "report".
fn says_exit(name: &str) -> Result<Option<bool>> {
    match env::variable(name) {
        None => Ok(None),
        Some(text) if text.eq_ignore_ascii_case("exit") => Ok(Some(true)),
        Some(text) if text.eq_ignore_ascii_case("report") => Ok(Some(false)),
        Some(text) => Err(Error::invalid(format!(
            "{name} is {text:?}; give \"exit\" or \"report\""
        ))),
    }
}

/// A variable that is off unless it is set.
pub fn is_on(name: &str) -> Result<bool> {
    let text = env::variable(name).map(|text| text.to_ascii_lowercase());
    match text.as_deref() {
        None | Some("0" | "false" | "no" | "off" | "n") => Ok(false),
        Some("1" | "true" | "yes" | "on" | "y") => Ok(true),
        Some(other) => Err(Error::invalid(format!("{name} is {other:?}; give 1 or 0"))),
    }
}

fn parse_duration(text: &str) -> Option<Duration> {
    let text = text.to_ascii_lowercase();
    if ["forever", "never", "none", "off", "inf", "infinity"].contains(&text.as_str()) {
        return Some(Duration::MAX);
    }
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let seconds = match &text[number.len()..] {
        "ms" => 0.001,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number.trim().parse::<f64>().ok()? * seconds).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, milliseconds) in [
            ("10", 10_000),
            ("0.5", 500),
            ("250MS", 250),
            ("2 min", 120_000),
            ("1h", 3_600_000),
            ("0", 0),
        ] {
            assert_eq!(
                parse_duration(text),
                Some(Duration::from_millis(milliseconds)),
                "{text}"
            );
        }
        assert_eq!(parse_duration("Forever"), Some(Duration::MAX));
        for text in ["-1", "nan", "1,5", "s", "3 days", "1e99"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
