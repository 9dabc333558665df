//! A module's file, for what is not loaded: its full symbol table and its debug information.
//!
//! Any call here may block for good, if the file's server is dead.

use std::ffi::OsStr;
use std::fs::OpenOptions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use libc::{Elf64_Ehdr, Elf64_Shdr};

use super::{Bytes, Module, Symbols};
use crate::Deadline;
use crate::os::unshared::Unshared;

const COMPRESSED: u64 = 0x800;
const NO_BITS: u32 = 8;
/// The most that a compressed section may come to.
const LARGEST_INFLATED: u64 = 32 << 20;

pub struct ElfFile {
    bytes: Bytes,
    sections: Vec<(Vec<u8>, Elf64_Shdr)>,
}

impl ElfFile {
    /// The file that `module` was loaded from, unless it has been replaced since.
    pub fn of(module: &Module, deadline: Deadline) -> Option<Self> {
        let path = match module.is_executable {
            true => Path::new("/proc/thread-self/exe"),
            false => &module.path,
        };
        let file = Self::open(path, deadline)?;
        // The headers and the build id are at the start.
        let loaded = Bytes::memory().get::<[u8; 1024]>(module.start())?;
        (file.bytes.get(0) == Some(loaded)).then_some(file)
    }

    fn open(path: &Path, deadline: Deadline) -> Option<Self> {
        // Opening a FIFO or a device that has taken the file's place could disturb it.
        (path.is_absolute() && path.is_file()).then_some(())?;
        let mut options = OpenOptions::new();
        let file = (options.read(true).custom_flags(libc::O_NONBLOCK)).open(path);
        let bytes = Bytes::file(file.and_then(Unshared::briefly).ok()?, deadline);
        let header: Elf64_Ehdr = bytes.get(0)?;
        let table = bytes.part(header.e_shoff, u64::MAX);
        let section = |index: u16| -> Option<Elf64_Shdr> {
            table.get(u64::from(index) * size_of::<Elf64_Shdr>() as u64)
        };
        let names = bytes.part(section(header.e_shstrndx)?.sh_offset, u64::MAX);
        let sections = (0..header.e_shnum).map_while(section);
        let sections = sections.map(|it| (names.string(it.sh_name.into(), 32), it));
        let sections = sections.collect();
        Some(Self { bytes, sections })
    }

    /// The file that its debug information was moved to, found as gdb finds it.
    pub fn debug_file(&self, module: &Module, deadline: Deadline) -> Option<Self> {
        let id = self.build_id();
        let by_id = id.as_ref().and_then(|id| id.split_at_checked(2));
        let by_id = by_id.map(|(a, b)| format!("/usr/lib/debug/.build-id/{a}/{b}.debug"));
        let mut paths: Vec<PathBuf> = by_id.into_iter().map(PathBuf::from).collect();
        if let Some(link) = self.section(".gnu_debuglink", false) {
            let (name, folder) = (link.string(0, 255), module.path.parent()?);
            let name = OsStr::from_bytes(&name);
            paths.extend([folder.join(name), folder.join(".debug").join(name)]);
        }
        let mut files = paths.iter().filter_map(|path| Self::open(path, deadline));
        files.find(|file| file.build_id() == id)
    }

    fn build_id(&self) -> Option<String> {
        let note = self.section(".note.gnu.build-id", false)?;
        let id = note.part(16, 64).to_vec()?;
        Some(id.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn header(&self, name: &str) -> Option<&Elf64_Shdr> {
        let (_, header) = self.sections.iter().find(|it| it.0 == name.as_bytes())?;
        (header.sh_type != NO_BITS).then_some(header)
    }

    pub fn has(&self, section: &str) -> bool {
        self.header(section).is_some()
    }

    /// A compressed section is given only if it `may_inflate`, as that reads all of it.
    pub fn section(&self, name: &str, may_inflate: bool) -> Option<Bytes> {
        const ZLIB: u64 = 1;
        let header = self.header(name)?;
        let bytes = self.bytes.part(header.sh_offset, header.sh_size);
        if header.sh_flags & COMPRESSED == 0 {
            return Some(bytes);
        }
        let [method, size] = bytes.get::<[u64; 2]>(0)?;
        (may_inflate && method == ZLIB && size <= LARGEST_INFLATED).then_some(())?;
        let packed = bytes.part(24, LARGEST_INFLATED).to_vec()?;
        let inflated =
            miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&packed, size as usize);
        Some(Bytes::copy(inflated.ok()?, 0).part(0, size))
    }

    pub fn symbols(&self) -> Option<Symbols> {
        let entries = self.section(".symtab", false)?;
        Some(Symbols::new(entries, self.section(".strtab", false)?))
    }

    pub fn is_spent(&self) -> bool {
        self.bytes.is_spent()
    }
}
