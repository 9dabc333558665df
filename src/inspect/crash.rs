//! Reads the stack of a thread that waits in a signal's handler, and what else explains its crash.
//!
//! The surest comes first, and each step is handed over as it ends: the process may not see the next.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::bounds::{NAME_LIMIT, name_from};
use super::elf::{Bytes, Module, Modules};
use super::findings::outside_any_module;
use super::library;
use super::native::{self, Names, Registers, SP, Unwinder};
use super::python::Python;
use super::snapshot::Frame;
use super::tasks::Task;
use crate::Deadline;
use crate::file;
use crate::os::signals::{Record, Source};
use crate::os::{file_system, own_memory};

const INNERMOST_FRAMES: usize = 48;
/// How far from the stack pointer an access may be, and still be taken for one to the stack.
const STACK_REACH: u64 = 64 << 10;

/// What is known of a crash so far.
#[derive(Clone, Debug, Default)]
pub struct Crash {
    /// Outermost first: Python's, and the native ones that the last of those has called.
    pub frames: Vec<Frame>,
    /// The address that could not be used.
    pub address: Option<u64>,
    /// Whether that lies just beyond the thread's stack.
    pub is_stack_overflow: bool,
    /// What the C library printed before it aborted.
    pub complaint: Option<String>,
    /// The file at the address of a SIGBUS.
    pub mapping: Option<Mapping>,
    /// Whether the program's handler is a part of Python itself.
    pub is_handled_by_python: bool,
}

/// A place in a mapped file.
#[derive(Clone, Debug, Default)]
pub struct Mapping {
    /// As the kernel names it.
    pub path: String,
    /// In bytes.
    pub offset: u64,
    /// The file's size now.
    pub size: Option<u64>,
    /// Where its file system is mounted, if that has no room left.
    pub full_mount: Option<String>,
}

/// The stack pointer of a thread that sleeps.
pub fn stack_pointer(thread: u32) -> Option<u64> {
    Some(Task::read(thread)?.sleep?.sp)
}

/// Calls `tell` whenever more is known. It may block on a dead file system.
pub fn read(record: &Record, deadline: Deadline, tell: impl Fn(&Crash)) {
    let modules = Modules::read().unwrap_or_default();
    let is_python = |it: &Module| {
        ["python", "libpython"]
            .iter()
            .any(|name| it.file_name().starts_with(name))
    };
    let mut crash = Crash {
        is_handled_by_python: modules.at(record.handler).is_some_and(is_python),
        ..Crash::default()
    };
    let python = Python::find(&modules).and_then(|(_, python)| {
        let mut python = python.ok()?;
        let states = python.threads().remove(&record.thread)?;
        let mut stacks = states.iter().map(|it| python.stack(it, || false));
        stacks.find(|it| !it.frames.is_empty())
    });
    let python = python.unwrap_or_default();
    let outer = python.frames.len().saturating_sub(INNERMOST_FRAMES);
    crash.frames = (python.frames[outer..].iter())
        .map(|it| Frame::clone(it))
        .collect();
    let in_python = crash.frames.len();
    let addresses = unwind(record, &modules, python.native_boundary, &mut crash);
    tell(&crash);

    match (record.signal, crash.address) {
        (libc::SIGABRT, _) => crash.complaint = complaint(&modules),
        (libc::SIGBUS, Some(address)) => read_mapping(address, |mapping| {
            crash.mapping = Some(mapping.clone());
            tell(&crash);
        }),
        _ => {}
    }
    name(&modules, &addresses, deadline, |names| {
        crash.frames.truncate(in_python);
        for address in addresses.iter().rev() {
            let named = names.get(address).cloned();
            (crash.frames).extend(named.unwrap_or_else(|| vec![outside_any_module()]));
        }
        tell(&crash);
    });
}

/// Gives the native frames, innermost first, and fills in what the registers tell.
fn unwind(
    record: &Record,
    modules: &Modules,
    boundary: Option<u64>,
    crash: &mut Crash,
) -> Vec<u64> {
    let (mut sp, memory) = (record.registers[SP], Bytes::memory());
    let mut start = Registers::all(record.pc, record.registers);
    if matches!(record.source, Source::Fault(at) if at == record.pc)
        && modules.at(record.pc).is_none()
    {
        start = start.after_wild_call(&memory).unwrap_or(start);
    }
    let mut unwinder = Unwinder::new(modules).limited_to(INNERMOST_FRAMES);
    let mut stack = unwinder.unwind(start, &memory, boundary.unwrap_or(u64::MAX));
    match (&record.source, stack.first_signal) {
        (&Source::Fault(address), _) => crash.address = Some(address),
        // A handler of the program's has raised it again, so the fault lies above that handler.
        (Source::ThisProcess, Some(at)) if record.signal != libc::SIGABRT => {
            sp = stack.frames.drain(..=at).next_back().map_or(sp, |it| it.1);
            crash.address = Some(record.last_fault).filter(|&it| it != 0);
        }
        _ => {}
    }
    crash.address =
        (crash.address).filter(|_| [libc::SIGSEGV, libc::SIGBUS].contains(&record.signal));
    let is_beyond = |address: u64| {
        let has_left_it = address > sp && own_memory::get::<u8>(sp).is_none();
        let reach = if has_left_it {
            u32::MAX.into()
        } else {
            STACK_REACH
        };
        address != record.pc && address.abs_diff(sp) < reach
    };
    crash.is_stack_overflow =
        record.signal == libc::SIGSEGV && crash.address.is_some_and(is_beyond);
    stack.frames.iter().map(|it| it.0).collect()
}

/// The user's own modules come first, and only their files are read.
fn name(modules: &Modules, addresses: &[u64], deadline: Deadline, mut tell: impl FnMut(&Names)) {
    let mut by_module = BTreeMap::new();
    for (module, &address) in addresses
        .iter()
        .filter_map(|it| Some((modules.at(*it)?, it)))
    {
        let key = (library::has_module(&module.path), module.start());
        let (_, its) = by_module.entry(key).or_insert((module, Vec::new()));
        its.push(address);
    }
    let mut names = Names::new();
    for (module, its) in by_module.values() {
        names.extend(native::from_exports(module, its, false));
    }
    let mut files = Vec::new();
    for (&(is_library, _), (module, its)) in &by_module {
        let mut found = native::from_exports(module, its, true);
        let file = (!is_library).then(|| native::with_symbols(module, &mut found, deadline));
        names.extend(found.clone());
        files.extend(file.flatten().map(|file| (module, file, found)));
        tell(&names);
    }
    for (module, file, mut found) in files {
        native::with_lines(module, &file, &mut found);
        names.extend(found);
        tell(&names);
    }
}

/// glibc keeps it for debuggers, after the size of its block.
fn complaint(modules: &Modules) -> Option<String> {
    let is_libc = |it: &&Module| {
        ["libc.so", "libc-2"]
            .iter()
            .any(|name| it.file_name().starts_with(name))
    };
    let libc = modules.iter().find(is_libc)?;
    let [variable] = libc.exports()?.variables(["__abort_msg"]);
    let block =
        own_memory::get::<u64>(variable?.wrapping_add(libc.bias())).filter(|&it| it != 0)?;
    let mut bytes = [0; NAME_LIMIT];
    let length = own_memory::read(block + 4, &mut bytes);
    let text = bytes[..length]
        .split(|&byte| byte == 0)
        .next()?
        .trim_ascii();
    (!text.is_empty()).then(|| name_from(text))
}

fn read_mapping(address: u64, mut tell: impl FnMut(&Mapping)) {
    let Some((path, offset, inode)) = mapped_at(address) else {
        return;
    };
    let mut mapping = Mapping {
        path: name_from(path.as_bytes()),
        offset,
        ..Mapping::default()
    };
    tell(&mapping);
    // Shared memory is often unlinked, and is then found only by a descriptor.
    let open = file::numbers_in("/proc/thread-self/fd").unwrap_or_default();
    let open = (open.iter()).map(|fd| PathBuf::from(format!("/proc/thread-self/fd/{fd}")));
    let open = open.filter(|it| fs::read_link(it).is_ok_and(|target| target == Path::new(&path)));
    let mut files = std::iter::once(PathBuf::from(&path)).chain(open);
    let file = files.find_map(|it| fs::metadata(it).ok().filter(|it| it.ino() == inode));
    mapping.size = file.map(|it| it.len());
    let device = |path: &Path| fs::metadata(path).ok().map(|it| it.dev());
    let folder = Path::new(&path)
        .parent()
        .filter(|it| it.parent().is_some() && file_system::is_full(it));
    let mount = folder.and_then(|it| {
        it.ancestors()
            .take_while(|up| device(up) == device(it))
            .last()
    });
    mapping.full_mount = mount.map(|it| name_from(it.as_os_str().as_encoded_bytes()));
    tell(&mapping);
}

/// The path, the offset and the inode.
fn mapped_at(address: u64) -> Option<(String, u64, u64)> {
    let maps = file::open("/proc/thread-self/maps").ok()?;
    let mut lines = BufReader::new(maps).split(b'\n').map_while(Result::ok);
    lines.find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        let [range, _, offset, _, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let hex = |word| u64::from_str_radix(word, 16).ok();
        let (start, end) = range.split_once('-')?;
        let within = address
            .checked_sub(hex(start)?)
            .filter(|_| Some(address) < hex(end))?;
        let path = Some(path.trim_start()).filter(|it| it.starts_with('/'))?;
        Some((path.to_owned(), hex(offset)? + within, inode.parse().ok()?))
    })
}
