//! One bar as one line of text. It never passes its width, and its rate counts only this run's work.

use std::time::{Duration, Instant};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::options::{Options, Prefixes};
use crate::text;

/// A running bar shows its rate over the last one or two of these.
const RATE_WINDOW: Duration = Duration::from_secs(10);
const TEXT_LIMIT: usize = 1024;
const LONGEST_GAUGE: usize = 500;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

#[derive(Clone, Copy)]
struct Mark {
    at: Instant,
    count: u64,
}

pub(super) struct Line {
    pub(super) label: String,
    pub(super) note: String,
    pub(super) total: Option<u64>,
    /// The caller's own text for all of it.
    pub(super) own: Option<String>,
    tag: String,
    unit: String,
    multiplier: f64,
    prefixes: Prefixes,
    ascii: bool,
    start: Mark,
    window: [Mark; 2],
}

/// A user's text, fit to go in a line.
pub(super) fn shown(given: &str) -> String {
    shown_up_to(given, TEXT_LIMIT)
}

/// The same for a whole line, whose gauge takes three bytes a cell.
pub(super) fn shown_whole(given: &str) -> String {
    shown_up_to(given, 2 * TEXT_LIMIT + 3 * LONGEST_GAUGE)
}

fn shown_up_to(given: &str, limit: usize) -> String {
    text::cut(text::one_line(text::prefix(given, limit + 4)), limit)
}

impl Line {
    pub(super) fn new(options: &Options, tag: String, now: Instant) -> Self {
        let start = Mark {
            at: now,
            count: options.initial,
        };
        Self {
            label: shown(&options.label),
            note: String::new(),
            total: options.total,
            own: None,
            tag,
            unit: shown(options.unit.as_deref().unwrap_or("it")),
            multiplier: options.multiplier.unwrap_or(1.0),
            prefixes: options.prefixes,
            ascii: options.ascii,
            start,
            window: [start; 2],
        }
    }

    pub(super) fn is_blank(&self) -> bool {
        self.own.as_ref().is_some_and(String::is_empty)
    }

    /// Takes time and rate from here on.
    pub(super) fn restart(&mut self, count: u64, at: Instant) {
        self.start = Mark { at, count };
        self.window = [self.start; 2];
    }

    /// A jump before any work has been counted is a resume, and one back past the start a rewind.
    pub(super) fn jump(&mut self, from: u64, to: u64, now: Instant) {
        if from != to && (from == self.start.count || to < self.start.count) {
            self.restart(to, now);
        }
    }

    /// The line with the recent rate. With no width it has no gauge, as in a log.
    pub(super) fn running(&mut self, count: u64, now: Instant, width: Option<usize>) -> String {
        let here = Mark { at: now, count };
        if now - self.window[1].at >= RATE_WINDOW && count != self.window[1].count {
            self.window = [self.window[1], here];
        }
        self.write(self.window[0], here, width)
    }

    /// The line with the whole run's rate.
    pub(super) fn last(&self, count: u64, now: Instant, width: Option<usize>) -> String {
        self.write(self.start, Mark { at: now, count }, width)
    }

    fn write(&self, since: Mark, now: Mark, width: Option<usize>) -> String {
        if let Some(own) = &self.own {
            return fit(&self.tag, own, width);
        }
        let rate = now.count.saturating_sub(since.count) as f64 / (now.at - since.at).as_secs_f64();
        let rate = rate.is_normal().then_some(rate);
        let label = self.label.trim_end();
        let colon = match label {
            "" => "",
            _ if label.ends_with(':') => " ",
            _ => ": ",
        };
        let head = format!("{}{label}{colon}", self.tag);
        let comma = if self.note.is_empty() { "" } else { ", " };
        let tail = format!("{}{comma}{}]", self.rate(rate), self.note);
        let elapsed = clock((now.at - self.start.at).as_secs());
        let count = self.amount(now.count);

        // A count beyond the total shows that the total was wrong.
        let Some(total) = self.total.filter(|&total| total > 0 && now.count <= total) else {
            return fit(
                &head,
                &format!("{count}{} [{elapsed}, {tail}", self.unit),
                width,
            );
        };
        let share =
            |parts: usize| (u128::from(now.count) * parts as u128 / u128::from(total)) as usize;
        let left = rate.map_or("?".into(), |rate| {
            clock(((total - now.count) as f64 / rate) as u64)
        });
        let figures = format!(" {count}/{} [{elapsed}<{left}, {tail}", self.amount(total));
        let taken = head.width() + "100%||".len() + figures.width();
        let body = match width.map_or(0, |width| width.saturating_sub(taken)) {
            0 => format!("{}%{figures}", share(100)),
            room => {
                let cells = room.min(LONGEST_GAUGE);
                let gauge = self.gauge(share(cells * 8));
                format!("{:3}%|{gauge:cells$}|{figures}", share(100))
            }
        };
        fit(&head, &body, width)
    }

    fn gauge(&self, eighths: usize) -> String {
        if self.ascii {
            return "#".repeat(eighths / 8);
        }
        "█".repeat(eighths / 8) + EIGHTHS[eighths % 8]
    }

    fn amount(&self, count: u64) -> String {
        let units = count as f64 * self.multiplier;
        match self.shortened(units) {
            Some(short) => short,
            None if self.multiplier == 1.0 => count.to_string(),
            None => format!("{units:.3}")
                .trim_end_matches('0')
                .trim_end_matches('.')
                .into(),
        }
    }

    fn rate(&self, counts_a_second: Option<f64>) -> String {
        let unit = &self.unit;
        match counts_a_second.map(|rate| rate * self.multiplier) {
            None => format!("?{unit}/s"),
            Some(rate) if rate < 1.0 => format!("{:.2}s/{unit}", 1.0 / rate),
            Some(rate) => {
                let rate = self.shortened(rate).unwrap_or_else(|| format!("{rate:.2}"));
                format!("{rate}{unit}/s")
            }
        }
    }

    /// Three digits and a prefix, for a number that needs one.
    fn shortened(&self, mut number: f64) -> Option<String> {
        let step = match self.prefixes {
            Prefixes::None => return None,
            Prefixes::Decimal => 1000.0,
            Prefixes::Binary => 1024.0,
        };
        let mut prefix = None;
        for larger in "kMGTPE".chars() {
            if number >= 999.5 {
                (number, prefix) = (number / step, Some(larger));
            }
        }
        let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
        Some(format!("{number:.decimals$}{}", prefix?))
    }
}

fn clock(seconds: u64) -> String {
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, minutes, seconds) => format!("{minutes:02}:{seconds:02}"),
        (hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
    }
}

/// A long label gives up to half the line to the figures.
fn fit(head: &str, body: &str, width: Option<usize>) -> String {
    let Some(width) = width else {
        return format!("{head}{body}");
    };
    let room = width.saturating_sub(body.width()).max(width / 2);
    let line = if head.width() > room {
        format!("{} {body}", clip(head, room.saturating_sub(1)))
    } else {
        format!("{head}{body}")
    };
    clip(&line, width).into()
}

fn clip(text: &str, width: usize) -> &str {
    let mut used = 0;
    let beyond = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > width
    });
    beyond.map_or(text, |(at, _)| &text[..at])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(options: Options) -> (Line, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let after = move |seconds| start + Duration::from_secs(seconds);
        (Line::new(&options, String::new(), start), after)
    }

    fn of(total: u64) -> Options {
        Options {
            total: Some(total),
            ..Options::default()
        }
    }

    #[test]
    fn resumed_work_has_no_part_in_the_rate() {
        let expected = "92% 920/1000 [00:10<00:40, 2.00it/s]";
        let (given, after) = line(Options {
            initial: 900,
            ..of(1000)
        });
        assert_eq!(given.last(920, after(10), None), expected);
        let (mut jumped, after) = line(of(1000));
        jumped.jump(0, 900, after(60));
        assert_eq!(jumped.last(920, after(70), None), expected);
    }

    #[test]
    fn a_running_bar_has_the_recent_rate_and_the_last_line_the_mean() {
        let (mut line, after) = line(Options::default());
        line.running(1000, after(10), None);
        assert_eq!(
            line.running(1005, after(20), None),
            "1005it [00:20, 2.00s/it]"
        );
        assert_eq!(
            line.last(1005, after(20), None),
            "1005it [00:20, 50.25it/s]"
        );
    }

    #[test]
    fn numbers_are_scaled_and_never_rounded_up_to_done() {
        let prefixes = Prefixes::Binary;
        let (bytes, after) = line(Options {
            prefixes,
            unit: Some("B".into()),
            ..of(2 << 30)
        });
        let expected = "99% 2.00G/2.00G [1:08:16<00:00, 512kB/s]";
        assert_eq!(bytes.last((2 << 30) - 1, after(4096), None), expected);
        let (halves, after) = line(Options {
            multiplier: Some(0.5),
            ..of(20)
        });
        assert_eq!(
            halves.last(5, after(1), None),
            "25% 2.5/10 [00:01<00:03, 2.50it/s]"
        );
        assert_eq!(halves.last(22, after(1), None), "11it [00:01, 11.00it/s]");
    }

    #[test]
    fn a_line_fills_its_width_and_never_passes_it() {
        for label in ["", "époque", &"訓練".repeat(40), "\x1b[2J\n"] {
            let (line, after) = line(Options {
                label: label.into(),
                ..of(u64::MAX)
            });
            for width in 0..300 {
                let drawn = line.last(u64::MAX / 3, after(1), Some(width));
                assert!(drawn.width() <= width && !drawn.contains(char::is_control));
                assert!(width < 260 || drawn.width() == width, "{drawn}");
                assert!(width < 20 || drawn.contains("33%"), "{drawn}");
            }
        }
    }
}
