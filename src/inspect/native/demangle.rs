//! A symbol as its author wrote it, without parameters, and of bounded length.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

use crate::inspect::bounds::{NAME_LIMIT, name_from};

/// What compilers and linkers add to the name of a function's part, copy or version.
const SUFFIXES: [&str; 8] = [
    "@",
    ".cold",
    ".part.",
    ".isra.",
    ".constprop.",
    ".lto_priv.",
    ".llvm.",
    ".localalias",
];

/// Refuses more once it is full, as a short symbol can stand for a huge name.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        (self.0.len() <= NAME_LIMIT).then_some(()).ok_or(fmt::Error)
    }
}

pub fn demangle(symbol: &[u8]) -> String {
    let symbol = String::from_utf8_lossy(symbol);
    let mut name = Bounded(String::new());
    if let Ok(rust) = rustc_demangle::try_demangle(&symbol) {
        let _ = write!(name, "{rust:#}");
        return name_from(name.0.as_bytes());
    }
    let end = SUFFIXES.iter().filter_map(|it| symbol.find(it)).min();
    let symbol = &symbol[..end.unwrap_or(symbol.len())];
    let options = DemangleOptions::new().no_params().no_return_type();
    let is_demangled = symbol.starts_with("_Z")
        && Symbol::new(symbol).is_ok_and(|it| it.structured_demangle(&mut name, &options).is_ok());
    let is_usable = is_demangled || name.0.len() > NAME_LIMIT;
    name_from(if is_usable { &name.0 } else { symbol }.as_bytes())
}
