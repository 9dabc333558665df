//! Facts about this process's other threads, which are had without touching them.

use std::ops::Range;

use super::own_memory;
use super::process::thread_id;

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
