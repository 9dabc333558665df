//! What kind of file `unhang run` has been given, and whether the guard can be loaded into it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, ParseError, abi};

use crate::os::process;

const STARTERS: [&str; 8] = [
    "bash",
    "env",
    "hwloc-bind",
    "nice",
    "numactl",
    "sh",
    "stdbuf",
    "taskset",
];

type Elf = ElfStream<AnyEndian, File>;

/// What the loader needs to be told for a program.
#[derive(Default)]
pub struct Needs {
    /// AddressSanitizer's runtime, which refuses to run unless it is loaded first.
    pub first_library: Option<String>,
    pub has_static_mpi: bool,
    /// Whether it is a script, or a tool that only starts another program.
    pub may_start_another: bool,
}

fn is_executable(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
}

/// A file here comes before one on `PATH`, as a script's name needs no `./`.
pub fn locate(name: &OsStr) -> Option<PathBuf> {
    if Path::new(name).exists() {
        return Some(name.into());
    }
    let folders = std::env::var_os("PATH").filter(|_| !name.as_bytes().contains(&b'/'))?;
    let mut places = std::env::split_paths(&folders).map(|folder| folder.join(name));
    places.find(|place| is_executable(place))
}

/// Whether it is a binary, or a script for an interpreter other than Python. A pipe is never read.
pub fn is_native(path: &Path) -> bool {
    let mut start = Vec::new();
    let file = path.is_file().then(|| File::open(path));
    match file.map(|file| file?.take(512).read_to_end(&mut start)) {
        Some(Ok(_)) => {}
        Some(Err(_)) => return is_executable(path),
        None => return false,
    }
    // pip's scripts name Python on their second line, if its path is long.
    let text = String::from_utf8_lossy(&start);
    let names_python = |line: &str| {
        ["python", "pypy", "uv run"]
            .iter()
            .any(|it| line.contains(it))
    };
    let mut lines = text.lines();
    let is_foreign_script = lines
        .next()
        .is_some_and(|it| it.starts_with("#!") && !names_python(it))
        && !lines
            .next()
            .is_some_and(|it| it.starts_with("'''exec") || it.starts_with("\"exec\""))
        && path.extension().is_none_or(|it| it != "py");
    start.starts_with(&abi::ELFMAGIC) || (is_foreign_script && is_executable(path))
}

fn open(path: &Path) -> Option<Elf> {
    ElfStream::open_stream(File::open(path).ok()?).ok()
}

/// Says why `guard`, a library, cannot be loaded into the program.
pub fn examine(path: &Path, guard: &Path) -> Result<Needs, &'static str> {
    let is_privileged = path
        .metadata()
        .is_ok_and(|found| found.mode() & libc::S_ISUID != 0 && found.uid() != process::user_id());
    if is_privileged {
        return Err(
            "is set-user-ID, so the loader would leave the guard out; run it without unhang",
        );
    }
    // The kernel judges a script, or a file that cannot be read.
    let Some(mut program) = open(path) else {
        return Ok(Needs {
            may_start_another: true,
            ..Needs::default()
        });
    };
    let machine = |file: &Elf| (file.ehdr.class, file.ehdr.e_machine);
    if open(guard).is_some_and(|guard| machine(&guard) != machine(&program)) {
        return Err("was built for another kind of machine than unhang was");
    }
    if !(program.segments().iter()).any(|segment| segment.p_type == abi::PT_INTERP) {
        return Err(
            "is not a dynamically linked program, so the guard cannot be loaded into it; link it without -static",
        );
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_versioned = |rest: &str| {
        rest.chars()
            .all(|it| it.is_ascii_digit() || ".t".contains(it))
    };
    if name.strip_prefix("python").is_some_and(is_versioned) {
        return Err(
            "is Python, whose script would go unguarded; give the script itself: unhang run train.py",
        );
    }
    Ok(Needs {
        may_start_another: STARTERS.contains(&&*name),
        ..needs_of(&mut program).unwrap_or_default()
    })
}

fn needs_of(program: &mut Elf) -> Result<Needs, ParseError> {
    let entries = program.dynamic()?.into_iter().flatten();
    let needed: Vec<_> = (entries.filter(|it| it.d_tag == abi::DT_NEEDED)).collect();
    let mut needs = Needs::default();
    if let Some((_, names)) = program.dynamic_symbol_table()? {
        let libraries = needed.into_iter();
        let mut libraries = libraries.filter_map(|it| names.get(it.d_val() as usize).ok());
        let is_asan =
            |name: &&str| name.starts_with("libasan") || name.starts_with("libclang_rt.asan");
        needs.first_library = libraries.find(is_asan).map(str::to_owned);
    }
    if let Some((symbols, names)) = program.symbol_table()? {
        needs.has_static_mpi = symbols.iter().any(|symbol| {
            !symbol.is_undefined()
                && names.get_raw(symbol.st_name as usize).ok() == Some(b"PMPI_Init")
        });
    }
    Ok(needs)
}
