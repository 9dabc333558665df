//! A place in a code object, as the file, function and line that `traceback` would give.

use super::layout::Layout;
use super::objects::{self, SIZE, word};
use crate::inspect::library;
use crate::inspect::snapshot::{Frame, Language};
use crate::os::own_memory::{self, Plain};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub code: u64,
    /// A pointer, or before 3.11 an index.
    pub instruction: i64,
    /// Which copy of the instructions that points into. The first lies in the code object.
    pub copy: u32,
    pub is_generator: bool,
}

/// The memory does not hold what it should.
pub struct Torn;

/// `None` for a frame that is still being set up, which Python does not show either.
pub fn describe(layout: &Layout, place: Place) -> Result<Option<Frame>, Torn> {
    read(layout, place).ok_or(Torn)
}

fn read(layout: &Layout, place: Place) -> Option<Option<Frame>> {
    let look = || {
        let mut head = [0; 256];
        let length = own_memory::read(place.code, &mut head);
        let field = |offset| u64::at(&head[..length], offset);
        let kind = objects::live_type(layout, &head[..length])?;
        let [file, name, lines] = [layout.code_file, layout.code_name, layout.code_lines];
        Some(([kind, field(file)?, field(name)?, field(lines)?], head))
    };
    let (pointers @ [kind, file, name, lines], head) = look()?;
    objects::is_code_type(layout, kind).then_some(())?;
    let first_line = i32::at(&head, layout.code_first_line)?.into();
    let line = match layout.code_instructions {
        None => line_in_pairs(
            &objects::bytes(layout, lines)?,
            first_line,
            place.instruction * 2,
        ),
        Some(start) => {
            let copies = layout.free_threaded.map(|it| it.code_copies);
            let first = match copies.filter(|_| place.copy != 0) {
                // A length, and then the pointers.
                Some(copies) => word(u64::at(&head, copies)?, 8 + 8 * u64::from(place.copy))?,
                None => place.code + start,
            };
            let index = place.instruction.wrapping_sub(first as i64) / 2;
            let count = i64::at(&head, layout.object_size + SIZE)?;
            (-1..count).contains(&index).then_some(())?;
            let first_traceable = i32::at(&head, copies.unwrap_or(start).checked_sub(16)?)?;
            if !place.is_generator && index < first_traceable.into() {
                return Some(None);
            }
            line_in_locations(&objects::bytes(layout, lines)?, first_line, index)
        }
    };
    let (file, function) = (
        objects::string(layout, file)?,
        objects::string(layout, name)?,
    );
    // Had the code been freed meanwhile, any other strings could have taken their places.
    (look()?.0 == pointers).then_some(Some(Frame {
        is_library: library::has_python_file(&file),
        file: Some(file),
        line: line.and_then(|line| line.try_into().ok()),
        function,
        module: None,
        language: Language::Python,
    }))
}

/// 3.10: each pair gives a number of bytes, and how far their line is from the last.
fn line_in_pairs(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    if offset < 0 {
        return Some(line);
    }
    let mut end = 0;
    for pair in table.chunks_exact(2) {
        let step = Some(pair[1] as i8).filter(|&step| step != i8::MIN);
        line += i64::from(step.unwrap_or(0));
        end += i64::from(pair[0]);
        if offset < end {
            return step.map(|_| line);
        }
    }
    None
}

/// From 3.11: an entry starts at each byte with the top bit, which has its form and its length.
fn line_in_locations(table: &[u8], mut line: i64, index: i64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        end += i64::from(entry[0] & 7) + 1;
        if index < end {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

fn signed_varint(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (byte, shift) in bytes.iter().zip([0, 6, 12, 18, 24, 30]) {
        value |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 {
        -(value >> 1)
    } else {
        value >> 1
    }
}
