//! Which executable or library lies at an address, by /proc/self/maps and its headers in memory.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libc::{Elf64_Ehdr, Elf64_Phdr};

use super::{Bytes, Symbols};
use crate::file;
use crate::os::own_memory;

/// The modules that have code, by address.
#[derive(Default)]
pub struct Modules(Vec<Module>);

pub struct Module {
    pub path: PathBuf,
    pub is_executable: bool,
    mappings: Vec<Mapping>,
    segments: OnceCell<Vec<Elf64_Phdr>>,
}

pub struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    is_code: bool,
}

/// "START-END FLAGS OFFSET DEVICE INODE PATH", for a mapping that has a name.
pub fn parse(line: &[u8]) -> Option<(Mapping, &OsStr)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let hex = |word| u64::from_str_radix(word, 16).ok();
    let (start, end) = word()?.split_once('-')?;
    let mapping = Mapping {
        addresses: hex(start)?..hex(end)?,
        is_code: word()?.contains('x'),
        offset: hex(word()?)?,
    };
    let path = fields.nth(2)?.trim_ascii_start();
    (path.starts_with(b"/") || path == b"[vdso]").then_some((mapping, OsStr::from_bytes(path)))
}

impl Modules {
    pub fn read() -> io::Result<Self> {
        // /proc/self has neither of these once the main thread has ended.
        let executable = std::fs::read_link("/proc/thread-self/exe").unwrap_or_default();
        let maps = file::open("/proc/thread-self/maps")?;
        let mut modules: Vec<Module> = Vec::new();
        let has_no_code = |module: &mut Module| !module.mappings.iter().any(|it| it.is_code);
        for line in BufReader::new(maps).split(b'\n') {
            let line = line?;
            let Some((mapping, path)) = parse(&line) else {
                continue;
            };
            match modules.last_mut() {
                Some(last) if last.path.as_os_str() == path => last.mappings.push(mapping),
                _ => {
                    modules.pop_if(has_no_code);
                    modules.push(Module {
                        path: path.into(),
                        is_executable: executable == path,
                        mappings: vec![mapping],
                        segments: OnceCell::new(),
                    });
                }
            }
        }
        modules.pop_if(has_no_code);
        Ok(Self(modules))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Module> {
        self.0.iter()
    }

    /// The module that has code at `address`.
    pub fn at(&self, address: u64) -> Option<&Module> {
        let after = self.0.partition_point(|it| it.start() <= address);
        let module = &self.0[after.checked_sub(1)?];
        let holds = |it: &Mapping| it.is_code && it.addresses.contains(&address);
        module.mappings.iter().any(holds).then_some(module)
    }
}

impl Module {
    pub fn start(&self) -> u64 {
        self.mappings[0].addresses.start
    }

    pub fn file_name(&self) -> &str {
        (self.path.file_name().and_then(OsStr::to_str)).unwrap_or_default()
    }

    /// What the loader has added to the addresses in the file.
    pub fn bias(&self) -> u64 {
        let first = self.segment(libc::PT_LOAD);
        let linked_at = first.map_or(0, |it| it.p_vaddr.wrapping_sub(it.p_offset));
        self.start().wrapping_sub(linked_at)
    }

    /// The address of the segment of that type.
    pub fn address_of(&self, kind: u32) -> Option<u64> {
        Some(self.segment(kind)?.p_vaddr.wrapping_add(self.bias()))
    }

    fn segment(&self, kind: u32) -> Option<&Elf64_Phdr> {
        let segments = (self.segments).get_or_init(|| self.read_segments().unwrap_or_default());
        segments.iter().find(|it| it.p_type == kind)
    }

    fn read_segments(&self) -> Option<Vec<Elf64_Phdr>> {
        let header: Elf64_Ehdr = own_memory::get(self.start())?;
        header.e_ident.starts_with(b"\x7fELF\x02").then_some(())?;
        // patchelf may have moved the table to the end of the file.
        let table = self.mappings.iter().find_map(|it| {
            let within = header.e_phoff.checked_sub(it.offset)?;
            let address = it.addresses.start.checked_add(within)?;
            it.addresses.contains(&address).then_some(address)
        })?;
        let size = size_of::<Elf64_Phdr>() as u64;
        (0..header.e_phnum.into())
            .map(|index: u64| own_memory::get(table + index * size))
            .collect()
    }

    /// The symbols that it exports, which are in memory even if its file is gone.
    pub fn exports(&self) -> Option<Symbols> {
        const HASH: u64 = 4;
        const NAMES: u64 = 5;
        const SYMBOLS: u64 = 6;
        const GNU_HASH: u64 = 0x6fff_fef5;
        let memory = Bytes::memory();
        let dynamic = memory.part(self.address_of(libc::PT_DYNAMIC)?, 1 << 16);
        let table = |wanted| {
            let entries = (0..).map_while(|index| dynamic.get::<[u64; 2]>(index * 16));
            let mut entries = entries.take_while(|&[tag, _]| tag != 0);
            let [_, address] = entries.find(|&[tag, _]| tag == wanted)?;
            // The loader adds the bias in place, unless the segment is read-only.
            let bias = if address < self.start() {
                self.bias()
            } else {
                0
            };
            Some(memory.part(address.wrapping_add(bias), u32::MAX.into()))
        };
        let count = match table(HASH) {
            Some(hash) => hash.get::<u32>(4)?.into(),
            None => count_hashed(&table(GNU_HASH)?)?,
        };
        let entries = table(SYMBOLS)?.part(0, count * size_of::<libc::Elf64_Sym>() as u64);
        Some(Symbols::new(entries, table(NAMES)?))
    }
}

/// A GNU hash table gives no count: the symbols end with the chain of its last bucket.
fn count_hashed(table: &Bytes) -> Option<u64> {
    let [buckets, first, filter_words] = table.get::<[u32; 3]>(0)?.map(u64::from);
    let (buckets_at, word) = (16 + 8 * filter_words, |at| table.get::<u32>(at));
    let starts = (0..buckets).map_while(|index| word(buckets_at + 4 * index));
    let last = u64::from(starts.max()?);
    let chain_at = buckets_at + 4 * (buckets + last.checked_sub(first)?);
    let mut chain = (0..).map_while(|index| word(chain_at + 4 * index));
    Some(last + 1 + chain.position(|hash| hash & 1 == 1)? as u64)
}
