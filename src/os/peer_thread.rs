//! Facts about this process's other threads, which are had without touching them.

use std::ffi::CStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use super::own_memory;
use super::process::thread_id;

/// The ids in an open /proc/self/task. `read_dir` would hold a descriptor among the program's own.
pub fn ids(folder: &File) -> Vec<u32> {
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 19;
    let (fd, mut ids, mut buffer) = (folder.as_raw_fd(), Vec::new(), [0u8; 8192]);
    loop {
        // SAFETY: the kernel writes only within `buffer`.
        let filled =
            unsafe { libc::syscall(libc::SYS_getdents64, fd, buffer.as_mut_ptr(), buffer.len()) };
        if filled <= 0 {
            return ids;
        }
        let mut rest = &buffer[..filled as usize];
        while let Some(&[low, high]) = rest.get(LENGTH_AT..LENGTH_AT + 2) {
            let name = CStr::from_bytes_until_nul(&rest[NAME_AT..]).unwrap_or_default();
            ids.extend(name.to_str().ok().and_then(|it| it.parse::<u32>().ok()));
            rest = &rest[u16::from_ne_bytes([low, high]).into()..];
        }
    }
}

/// The CPU time of a thread, up to this very moment. It stands still only while the thread does.
pub fn cpu_ns(id: u32) -> Option<u64> {
    // The kernel's name for a thread's scheduler clock.
    let clock = (!(id as i32) << 3) | 6;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the kernel checks the clock, and `time` is writable.
    let is_known = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
    is_known.then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The kernel's id for a `pthread_t` that may be stale, which libc's own calls would crash on.
pub fn id_of(pthread: u64) -> Option<u32> {
    /// Where glibc keeps it. That is private, so it is tried on the calling thread first.
    const OFFSET: u64 = if cfg!(target_arch = "x86_64") {
        0x2d0
    } else {
        0xd0
    };
    let id_in = |pthread: u64| own_memory::get::<u32>(pthread.checked_add(OFFSET)?);
    // SAFETY: no preconditions.
    let own = unsafe { libc::pthread_self() };
    id_in(own as _).filter(|&id| i64::from(id) == thread_id())?;
    id_in(pthread)
}

/// The addresses of the dynamic loader.
pub fn loader() -> Option<Range<u64>> {
    // SAFETY: no preconditions.
    let base = unsafe { libc::getauxval(libc::AT_BASE) };
    let header: libc::Elf64_Ehdr = own_memory::get(base)?;
    let segments = (0..header.e_phnum.into()).filter_map(|index: u64| {
        let first = base.checked_add(header.e_phoff)?;
        own_memory::get::<libc::Elf64_Phdr>(
            first.checked_add(index * u64::from(header.e_phentsize))?,
        )
    });
    let ends = segments.filter_map(|it| it.p_vaddr.checked_add(it.p_memsz));
    Some(base..base.checked_add(ends.max()?)?)
}
