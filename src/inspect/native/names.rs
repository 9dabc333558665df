//! Names one module's addresses, in three steps that each cost more and improve on the last.

use std::collections::BTreeMap;

use addr2line::Context;
use addr2line::gimli::{Dwarf, Reader};

use super::demangle::demangle;
use crate::Deadline;
use crate::inspect::bounds::name_from;
use crate::inspect::elf::{Bytes, ElfFile, Module, Symbols};
use crate::inspect::library;
use crate::inspect::snapshot::{Frame, Language};

/// The frames at each address, outermost first: a function, and those inlined into it.
pub type Names = BTreeMap<u64, Vec<Frame>>;

fn frame(module: &Module, function: String, file: Option<&str>, line: Option<u32>) -> Frame {
    Frame {
        is_library: library::has_module(&module.path) || library::has_function(&function, file),
        file: file.map(|it| name_from(it.as_bytes())),
        line,
        function,
        module: Some(name_from(module.path.as_os_str().as_encoded_bytes())),
        language: Language::Native,
    }
}

/// From memory alone: offsets in the module, and exported names if `wants_names`.
pub fn from_exports(module: &Module, addresses: &[u64], wants_names: bool) -> Names {
    let unnamed = |address: u64| {
        let offset = format!("{:#x}", address.wrapping_sub(module.bias()));
        (address, vec![frame(module, offset, None, None)])
    };
    let mut names = addresses.iter().copied().map(unnamed).collect();
    if let Some(exports) = wants_names.then(|| module.exports()).flatten() {
        rename(module, &exports, &mut names);
    }
    names
}

fn rename(module: &Module, symbols: &Symbols, names: &mut Names) {
    let bias = module.bias();
    let in_file: Vec<_> = names.keys().map(|it| it.wrapping_sub(bias)).collect();
    for (frames, symbol) in names.values_mut().zip(symbols.functions(&in_file)) {
        if let Some(symbol) = symbol {
            *frames = vec![frame(module, demangle(&symbol), None, None)];
        }
    }
}

/// Adds the names in the module's file, and returns the file that has its debug information.
pub fn with_symbols(module: &Module, names: &mut Names, deadline: Deadline) -> Option<ElfFile> {
    let own = ElfFile::of(module, deadline)?;
    let separate = (!own.has(".debug_info")).then(|| own.debug_file(module, deadline));
    let separate = separate.flatten();
    if let Some(symbols) = own.symbols().or_else(|| separate.as_ref()?.symbols()) {
        rename(module, &symbols, names);
    }
    Some(separate.unwrap_or(own))
}

/// Adds files, lines and inlined calls, as far as `file` has them.
pub fn with_lines(module: &Module, file: &ElfFile, names: &mut Names) {
    // Inflating the system's debug packages would take longer than all the rest.
    let may_inflate = !library::has_module(&module.path);
    let none = Bytes::copy(Vec::new(), 0).part(0, 0);
    let section = |name: &str| {
        let is_needed = !name.starts_with(".debug_loc") && !name.starts_with(".debug_mac");
        let section = is_needed.then(|| file.section(name, may_inflate)).flatten();
        section.unwrap_or_else(|| none.clone())
    };
    let dwarf = Dwarf::load(|id| Ok(section(id.name())));
    let Ok(context) = dwarf.and_then(Context::from_dwarf) else {
        return;
    };
    for (address, frames) in names {
        let found = context.find_frames(address.wrapping_sub(module.bias()));
        let Ok(mut found) = found.skip_all_loads() else {
            continue;
        };
        let mut calls = Vec::new();
        while let Ok(Some(call)) = found.next() {
            let name = (call.function).and_then(|it| Some(demangle(&it.name.to_slice().ok()?)));
            let (file, line) = call.location.map_or((None, None), |it| (it.file, it.line));
            calls.push((name, file, line));
        }
        let Some(outermost) = calls.last_mut() else {
            continue;
        };
        // A symbol has the namespace, which debug information may leave out.
        let symbol = &frames[0].function;
        if !symbol.starts_with("0x") || outermost.0.is_none() {
            outermost.0 = Some(symbol.clone());
        }
        let named = |(name, file, line): (Option<_>, _, _)| Some(frame(module, name?, file, line));
        *frames = calls.into_iter().rev().filter_map(named).collect();
    }
}
