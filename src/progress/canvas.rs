//! Turns lines into the bytes that redraw them in place.
//!
//! The cursor rests at the end of the first row and never goes above it. So text that others print,
//! such as a traceback, pushes the bars down and is not wiped.

use unicode_width::UnicodeWidthStr;

use super::options::Style;

const WIPE_REST_OF_ROW: &str = "\x1b[K";

/// What is on the screen now.
#[derive(Default)]
pub(super) struct Canvas {
    /// The columns in use on each row, or `None` for a row that is another rank's.
    drawn: Vec<Option<usize>>,
}

impl Canvas {
    /// The bytes that put `above`, which is whole lines, where the bars were, and `rows` below it.
    pub(super) fn frame(&mut self, style: Style, above: &str, rows: &[Option<String>]) -> String {
        match style {
            Style::Log => above.into(),
            Style::Notebook => self.one_line(above, rows),
            Style::Terminal if above.is_empty() => self.stack(rows),
            Style::Terminal => self.stack(&[]) + &above.replace('\n', "\r\n") + &self.stack(rows),
        }
    }

    fn stack(&mut self, rows: &[Option<String>]) -> String {
        let height = rows.len().max(self.drawn.len());
        if height == 0 {
            return String::new();
        }
        let mut bytes = String::new();
        for row in 0..height {
            bytes += if row == 0 { "\r" } else { "\r\n" };
            let now = rows.get(row).and_then(Option::as_deref);
            if now.is_some() || self.drawn.get(row).is_some_and(Option::is_some) {
                bytes.extend([now.unwrap_or(""), WIPE_REST_OF_ROW]);
            }
        }
        let widths = rows.iter().map(|row| row.as_deref().map(str::width));
        self.drawn = widths.collect();
        if height > 1 {
            bytes += &format!("\x1b[{}A\r", height - 1);
            if let Some(&Some(columns @ 1..)) = self.drawn.first() {
                bytes += &format!("\x1b[{columns}C");
            }
        }
        bytes
    }

    /// A notebook cannot move up or wipe, so blanks cover what was longer.
    fn one_line(&mut self, above: &str, rows: &[Option<String>]) -> String {
        let mut covered = self.drawn.pop().flatten().unwrap_or(0);
        let rows: Vec<_> = rows.iter().filter_map(Option::as_deref).collect();
        let line = rows.join(" | ");
        let mut bytes = String::new();
        if covered > 0 && (line.is_empty() || !above.is_empty()) {
            bytes = format!("\r{}\r", " ".repeat(std::mem::take(&mut covered)));
        }
        bytes += above;
        if !line.is_empty() {
            let blanks = " ".repeat(covered.saturating_sub(line.width()));
            bytes += &format!("\r{line}{blanks}");
            self.drawn.push(Some(line.width()));
        }
        bytes
    }
}
