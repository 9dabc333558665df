//! A status as one SVG picture: the stacks as a tree that grows down, the odd ranks' branches red.
//!
//! Each place is equally wide, as one rank among thousands must still be legible. It has no script.

use svg::node::element::{Group, Rectangle, Text, Title};
use svg::{Document, Node};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::status::Status;
use super::words;
use crate::lifeline::RankSet;
use crate::text::one_line;

const MARGIN: usize = 12;
const COLUMN: usize = 300;
const LINE: usize = 24;
const CHARACTER: f64 = 7.3;
/// In characters.
const CAPTION: usize = 37;
const NARROWEST: usize = 3 * COLUMN;
const COLUMNS_SHOWN: usize = 64;
const ODD: &str = "#f5b5ae";
const USUAL: &str = "#cfe0f3";

/// A frame, with all that was called from it.
#[derive(Default)]
struct Branch {
    phrase: String,
    ranks: RankSet,
    /// Whether it closes a stack with who is there, and is no frame.
    is_caption: bool,
    branches: Vec<Self>,
}

impl Branch {
    fn add(&mut self, frames: &[String], captions: &[String], ranks: &RankSet) {
        self.ranks.absorb(ranks);
        let (phrase, frames, captions, is_caption) = match (frames, captions) {
            ([first, rest @ ..], _) => (first, rest, captions, false),
            ([], [first, rest @ ..]) => (first, frames, rest, true),
            ([], []) => return,
        };
        let is_same = |it: &Self| it.phrase == *phrase && !is_caption;
        let index = self.branches.iter().position(is_same).unwrap_or_else(|| {
            self.branches.push(Self {
                phrase: phrase.clone(),
                is_caption,
                ..Self::default()
            });
            self.branches.len() - 1
        });
        self.branches[index].add(frames, captions, ranks);
    }

    fn width(&self) -> usize {
        let below: usize = self.branches.iter().map(Self::width).sum();
        below.max(COLUMN)
    }

    fn height(&self) -> usize {
        let below = self.branches.iter().map(|it| LINE + it.height());
        below.max().unwrap_or(0)
    }

    fn draw_branches(&self, mut x: usize, y: usize, odd: &RankSet, picture: &mut Document) {
        for branch in &self.branches {
            let (width, is_odd) = (branch.width(), branch.ranks.without(odd).is_empty());
            let tip = one_line(&format!("{}: {}", branch.ranks, branch.phrase));
            let mut cell = Group::new().add(Title::new(tip));
            if !branch.is_caption {
                let shape = Rectangle::new().set("x", x).set("y", y).set("rx", 3);
                let shape = shape.set("width", width - 4).set("height", LINE - 2);
                cell.append(shape.set("fill", if is_odd { ODD } else { USUAL }));
            }
            let label = label(&branch.phrase, x + 6, y, width - 16);
            cell.append(match branch.is_caption && is_odd {
                true => label.set("fill", "#b3261e").set("font-weight", "bold"),
                false => label,
            });
            picture.append(cell);
            branch.draw_branches(x, y + LINE, odd, picture);
            x += width;
        }
    }
}

/// Captions as lines that fit a column, where they have a space to break at.
fn wrapped(captions: &[String]) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for caption in captions {
        for (index, word) in one_line(caption).split(' ').enumerate() {
            let fits = |line: &String| index > 0 && line.width() + word.width() < CAPTION;
            match lines.last_mut().filter(|line| fits(line)) {
                Some(line) => *line += &format!(" {word}"),
                None => lines.push(word.to_owned()),
            }
        }
    }
    lines
}

/// One line of text, cut to its room.
fn label(text: &str, x: usize, y: usize, room: usize) -> Text {
    let (text, mut left) = (one_line(text), room as f64 / CHARACTER - 1.0);
    let fits = |character: &char| {
        left -= character.width().unwrap_or(0) as f64;
        left >= 0.0
    };
    let mut shown: String = text.chars().take_while(fits).collect();
    shown.extend((shown.len() < text.len()).then_some('…'));
    Text::new(shown).set("x", x).set("y", y + 15)
}

impl Status {
    /// The picture. Unless `is_full`, it folds libraries' frames and threads.
    pub fn to_svg(&self, is_full: bool) -> String {
        let mut root = Branch::default();
        for absence in &self.evidence.absences {
            let captions = [absence.ranks.to_string(), words::absence(&absence.why)];
            root.add(&[], &wrapped(&captions), &absence.ranks);
        }
        let (rows, _) = self.rows(is_full);
        for row in rows.iter().take(COLUMNS_SHOWN) {
            let captions = [vec![row.ranks.to_string()], row.role(), self.remarks(row)];
            root.add(&row.phrases, &wrapped(&captions.concat()), &row.ranks);
        }
        let mut lines = self.verdict().to_vec();
        let more = rows.len().saturating_sub(COLUMNS_SHOWN);
        lines.extend((more > 0).then(|| format!("{more} more places are not drawn")));

        let (room, top) = (root.width().max(NARROWEST), 2 * MARGIN + lines.len() * LINE);
        let (width, height) = (room + 2 * MARGIN, top + root.height() + MARGIN);
        let paper = Rectangle::new().set("width", width).set("height", height);
        let mut picture = Document::new()
            .set("width", width)
            .set("height", height)
            .set("viewBox", (0, 0, width, height))
            .set("font-family", "monospace")
            .set("font-size", 12)
            .add(paper.set("fill", "white"));
        for (index, line) in lines.iter().enumerate() {
            let line = label(line, MARGIN, MARGIN + index * LINE, room);
            picture.append(line.set("font-weight", "bold"));
        }
        root.draw_branches(MARGIN, top, &self.odd, &mut picture);
        // XML has no way to write these two.
        format!("{picture}\n").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
    }
}
