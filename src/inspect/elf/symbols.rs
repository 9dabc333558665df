//! A symbol table, gone through in pieces. No index is built, as each is asked once.

use addr2line::gimli::Reader;
use libc::Elf64_Sym;

use super::Bytes;
use crate::os::own_memory::Plain;

const ENTRY: u64 = size_of::<Elf64_Sym>() as u64;
const PIECE: u64 = 4096 * ENTRY;
const LONGEST_NAME: u64 = 16 * 1024;
const OBJECT: u8 = 1;
const FUNCTION: u8 = 2;

pub struct Symbols {
    entries: Bytes,
    names: Bytes,
}

impl Symbols {
    pub fn new(entries: Bytes, names: Bytes) -> Self {
        Self { entries, names }
    }

    fn each_defined(&self, kind: u8, mut visit: impl FnMut(Elf64_Sym)) {
        let starts = (0..self.entries.len() as u64).step_by(PIECE as usize);
        for piece in starts.map_while(|start| self.entries.part(start, PIECE).to_vec()) {
            let mut offset = 0;
            while let Some(symbol) = Elf64_Sym::at(&piece, offset) {
                if symbol.st_info & 0xf == kind && symbol.st_shndx != 0 {
                    visit(symbol);
                }
                offset += ENTRY;
            }
        }
    }

    /// The addresses in the file of the variables with these names.
    pub fn variables<const N: usize>(&self, names: [&str; N]) -> [Option<u64>; N] {
        let mut found = [None; N];
        self.each_defined(OBJECT, |symbol| {
            // Most names differ at once, which spares reading them.
            let start = self.names.get::<[u8; 3]>(symbol.st_name.into());
            for (name, found) in names.iter().zip(&mut found) {
                if start.is_some_and(|start| name.as_bytes().starts_with(&start))
                    && self.names.string(symbol.st_name.into(), 64) == name.as_bytes()
                {
                    *found = Some(symbol.st_value);
                }
            }
        });
        found
    }

    /// The name of the function at each of these sorted addresses in the file.
    pub fn functions(&self, addresses: &[u64]) -> Vec<Option<Vec<u8>>> {
        let mut found = vec![None::<Vec<u8>>; addresses.len()];
        // Of `read`, `__read` and `__libc_read`, people know the first.
        let obscurity = |name: &[u8]| (name.starts_with(b"_"), name.len());
        self.each_defined(FUNCTION, |symbol| {
            let mut index = addresses.partition_point(|&it| it < symbol.st_value);
            while index < addresses.len() && addresses[index] - symbol.st_value < symbol.st_size {
                let name = self.names.string(symbol.st_name.into(), LONGEST_NAME);
                let is_better = |old: &Vec<u8>| obscurity(&name) < obscurity(old);
                if !name.is_empty() && found[index].as_ref().is_none_or(is_better) {
                    found[index] = Some(name);
                }
                index += 1;
            }
        });
        found
    }
}
