//! The bounds that hold for every name and every walk, whatever the program's memory says.

use crate::text;

/// The most bytes in a name or a path.
pub const NAME_LIMIT: usize = 1024;
/// The most frames that are followed on one stack.
pub const DEEPEST: usize = 16 * 1024;

pub fn name_from(bytes: &[u8]) -> String {
    text::cut(String::from_utf8_lossy(bytes).into_owned(), NAME_LIMIT)
}
