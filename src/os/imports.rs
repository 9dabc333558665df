//! What the loaded objects define and import, and the rebinding of an import to another function.
//!
//! It reads the loader's own tables, and never calls `dlopen` or `dlsym`. So it runs no constructor
//! out of turn, and it sees a library that was opened with `RTLD_LOCAL`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use elf::abi;
use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

/// The relocations that fill a word with a function's address: a call, a load, and a pointer.
const ADDRESS_RELOCATIONS: [u32; 3] = match cfg!(target_arch = "aarch64") {
    true => [
        abi::R_AARCH64_JUMP_SLOT,
        abi::R_AARCH64_GLOB_DAT,
        abi::R_AARCH64_ABS64,
    ],
    false => [
        abi::R_X86_64_JUMP_SLOT,
        abi::R_X86_64_GLOB_DAT,
        abi::R_X86_64_64,
    ],
};
const IS_KNOWN_MACHINE: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// The program or a library. It stays mapped for as long as this is lent.
pub struct Object<'a> {
    info: &'a dl_phdr_info,
    headers: &'a [Elf64_Phdr],
    dynamic: &'a [[usize; 2]],
}

/// A word that holds the address of a function, by its name.
pub struct Import<'a> {
    pub name: &'a CStr,
    pub address: usize,
    /// Whether it is a pointer of the program's own, which that may have changed.
    pub is_variable: bool,
}

/// Gives each object to `visit`, in the order of loading. One thread does so at a time.
pub fn each_object(mut visit: impl FnMut(&Object)) {
    unsafe extern "C" fn relay(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a mapped object, and `visit` is the one below.
        unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            if let Some(header) = headers.iter().find(|it| it.p_type == libc::PT_DYNAMIC) {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as *const [usize; 2];
                let dynamic = std::slice::from_raw_parts(start, header.p_memsz as usize / 16);
                (*visit.cast::<&mut dyn FnMut(&Object)>())(&Object {
                    info,
                    headers,
                    dynamic,
                });
            }
        }
        0
    }
    if IS_KNOWN_MACHINE {
        let mut visit: &mut dyn FnMut(&Object) = &mut visit;
        // SAFETY: `visit` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(relay), (&raw mut visit).cast()) };
    }
}

/// The address of the first definition of `name`.
pub fn find(name: &CStr) -> Option<usize> {
    let mut found = None;
    each_object(|object| found = found.or_else(|| object.definition(name)));
    found
}

/// Waits until another thread's `dlopen` has ended, as an object is listed before it is relocated.
pub fn wait_for_the_loader() {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: any address may be asked about. The answer needs the loader's lock.
    unsafe { libc::dladdr(wait_for_the_loader as fn() as _, info.as_mut_ptr()) };
}

impl Object<'_> {
    /// No two objects that are loaded together have the same, nor has one that takes its place.
    pub fn id(&self) -> (usize, u32) {
        (
            self.dynamic.as_ptr() as usize,
            elf::hash::gnu_hash(self.file_name()),
        )
    }

    /// How many objects the process has unloaded.
    pub fn unloads(&self) -> u64 {
        self.info.dlpi_subs
    }

    /// Empty for the program.
    pub fn file_name(&self) -> &[u8] {
        // SAFETY: a C string of the loader's.
        let path = unsafe { CStr::from_ptr(self.info.dlpi_name) }.to_bytes();
        path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
    }

    fn bias(&self) -> usize {
        self.info.dlpi_addr as usize
    }

    fn value(&self, tag: i64) -> Option<usize> {
        let mut entries = self.dynamic.iter().take_while(|entry| entry[0] != 0);
        Some(entries.find(|entry| entry[0] == tag as usize)?[1])
    }

    fn segment(&self, kind: u32, address: usize) -> Option<(Range<usize>, u32)> {
        let mut headers = self.headers.iter().filter(|it| it.p_type == kind);
        headers.find_map(|header| {
            let start = self.bias().wrapping_add(header.p_vaddr as usize);
            let span = start..start + header.p_memsz as usize;
            span.contains(&address).then_some((span, header.p_flags))
        })
    }

    /// The loader adds the bias to these, but only where the dynamic section is writable.
    fn table<T>(&self, tag: i64) -> Option<*const T> {
        let value = self.value(tag)?;
        let mut places = [value, value.wrapping_add(self.bias())].into_iter();
        let place = places.find(|&place| self.segment(libc::PT_LOAD, place).is_some())?;
        Some(place as *const T)
    }

    /// The address of `name`, if this object defines it.
    pub fn definition(&self, name: &CStr) -> Option<usize> {
        let symbols = self.table::<Elf64_Sym>(abi::DT_SYMTAB)?;
        let names = self.table::<c_char>(abi::DT_STRTAB)?;
        // SAFETY: these are the tables that the loader itself trusts, read as it reads them.
        unsafe {
            let check = |index: u32| {
                let symbol = &*symbols.add(index as usize);
                let is_it = symbol.st_shndx != abi::SHN_UNDEF
                    && CStr::from_ptr(names.add(symbol.st_name as usize)) == name;
                is_it.then(|| self.bias().wrapping_add(symbol.st_value as usize))
            };
            let Some(header) = self.table::<u32>(abi::DT_GNU_HASH) else {
                return (0..*self.table::<u32>(abi::DT_HASH)?.add(1)).find_map(check);
            };
            let [bucket_count, first, filter_words, _] = *header.cast::<[u32; 4]>();
            let buckets = header.add(4 + 2 * filter_words as usize);
            let hash = elf::hash::gnu_hash(name.to_bytes());
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            while index >= first.max(1) {
                let link = *buckets.add(bucket_count as usize + (index - first) as usize);
                let found = (link | 1 == hash | 1).then(|| check(index)).flatten();
                if found.is_some() || link & 1 == 1 {
                    return found;
                }
                index += 1;
            }
            None
        }
    }

    /// Every word that the loader fills with a symbol's address.
    pub fn imports(&self) -> impl Iterator<Item = Import<'_>> {
        let symbols = self.table::<Elf64_Sym>(abi::DT_SYMTAB);
        let names = self.table::<c_char>(abi::DT_STRTAB);
        let lists = [
            (abi::DT_JMPREL, abi::DT_PLTRELSZ),
            (abi::DT_RELA, abi::DT_RELASZ),
        ];
        let relocations = lists.into_iter().filter_map(|(start, size)| {
            let count = self.value(size)? / size_of::<Relocation>();
            // SAFETY: the loader's own table, of the size that it states.
            Some(unsafe { std::slice::from_raw_parts(self.table::<Relocation>(start)?, count) })
        });
        let of_addresses =
            |it: &&Relocation| ADDRESS_RELOCATIONS.contains(&(it.info as u32)) && it.addend == 0;
        let relocations = relocations.flatten().filter(of_addresses);
        relocations.filter_map(move |relocation| {
            // SAFETY: a relocation names an entry of these tables.
            let name = unsafe {
                let symbol = &*symbols?.add((relocation.info >> 32) as usize);
                CStr::from_ptr(names?.add(symbol.st_name as usize))
            };
            let address = self.bias().wrapping_add(relocation.offset);
            let is_variable = relocation.info as u32 == ADDRESS_RELOCATIONS[2];
            Some(Import {
                name,
                address,
                is_variable,
            })
        })
    }

    fn word(&self, address: usize) -> Option<&AtomicUsize> {
        let (_, flags) = self.segment(libc::PT_LOAD, address)?;
        let is_data = flags & libc::PF_W != 0 && address.is_multiple_of(size_of::<usize>());
        // SAFETY: an aligned word of the object's data.
        is_data.then(|| unsafe { AtomicUsize::from_ptr(address as *mut usize) })
    }

    /// Whether the import at this address goes to `function`.
    pub fn is_bound(&self, address: usize, function: usize) -> bool {
        self.word(address)
            .is_some_and(|word| word.load(SeqCst) == function)
    }

    /// Sends the object's later calls of `import` to `function`, if they would go to `original`.
    /// False if someone has sent them elsewhere, or the word cannot be written.
    ///
    /// # Safety
    ///
    /// The object is relocated, and `function` has the import's signature and is never unloaded.
    pub unsafe fn rebind(&self, import: &Import, original: usize, function: usize) -> bool {
        let address = import.address;
        let Some(word) = self.word(address) else {
            return false;
        };
        let now = word.load(SeqCst);
        // Until its first call, a lazy import leads to a stub in the object itself.
        let is_lazy = !import.is_variable && self.segment(libc::PT_LOAD, now).is_some();
        if now != original && !is_lazy {
            return now == function;
        }
        // SAFETY: the page is put back as the loader left it, and `each_object` lets no other thread
        // do the same meanwhile.
        unsafe {
            let size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let page = address / size * size;
            let is_sealed = (self.segment(libc::PT_GNU_RELRO, address))
                .is_some_and(|(span, _)| page + size <= span.end);
            let protect = |access| !is_sealed || libc::mprotect(page as _, size, access) == 0;
            let is_open = protect(libc::PROT_READ | libc::PROT_WRITE);
            if is_open {
                let _ = word.compare_exchange(now, function, SeqCst, SeqCst);
                protect(libc::PROT_READ);
            }
            word.load(SeqCst) == function
        }
    }
}
