//! Keeps users' text bounded, and keeps it from driving a terminal.

use std::time::Duration;

/// The most bytes that a message keeps.
pub const MESSAGE_LIMIT: usize = 64 * 1024;

const CUT_MARK: &str = " [cut]";

/// `text` in at most `limit` bytes: cut on a character boundary, and marked, if it was longer.
pub fn cut(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        let kept = prefix(&text, limit.saturating_sub(CUT_MARK.len())).len();
        text.truncate(kept);
        text.push_str(prefix(CUT_MARK, limit));
        text.shrink_to_fit();
    }
    text
}

/// The longest start of `text` that has whole characters and at most `limit` bytes.
pub fn prefix(text: &str, limit: usize) -> &str {
    let end = (0..=limit.min(text.len())).rfind(|&at| text.is_char_boundary(at));
    &text[..end.unwrap_or(0)]
}

/// `text` on one line, with its control characters spelt out.
pub fn one_line(text: &str) -> String {
    spell_out(text, &[])
}

/// `text` with its control characters spelt out, but for line ends and tabs.
pub fn lines(text: &str) -> String {
    spell_out(text, &['\n', '\t'])
}

/// "0.5 s", or "300 s".
pub fn in_seconds(span: Duration) -> String {
    match span.as_secs_f64() {
        seconds @ ..10.0 => format!("{} s", (seconds * 100.0).round() / 100.0),
        seconds => format!("{seconds:.0} s"),
    }
}

/// Whether a terminal would obey it, or rearrange the text round it.
pub fn drives_terminals(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn spell_out(text: &str, allowed: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if drives_terminals(c) && !allowed.contains(&c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_is_cut_between_characters_and_marked() {
        assert_eq!(cut("é".repeat(10), 11), "éé [cut]");
        assert_eq!(cut("é".repeat(5), 10), "ééééé");
    }

    #[test]
    fn control_characters_are_shown() {
        assert_eq!(one_line("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
        assert_eq!(lines("a\r\n\tb"), "a\\r\n\tb");
    }
}
