//! Reads this process's memory through the kernel, so that a stale pointer gives no bytes instead
//! of a fault. No privilege is needed for that.

use super::process::thread_id;

/// Fills as much of `buffer` as is readable at `address`, and returns how much. Async-signal-safe.
pub fn read(address: u64, buffer: &mut [u8]) -> usize {
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address as usize),
        iov_len: buffer.len(),
    };
    // The process's own id stops working once its main thread has ended.
    let us = thread_id();
    let (count, flags) = (1usize, 0usize);
    let call = libc::SYS_process_vm_readv;
    // SAFETY: the kernel writes only within `buffer`, and checks the other address.
    let copied = unsafe { libc::syscall(call, us, &local, count, &remote, count, flags) };
    let length = usize::try_from(copied).unwrap_or(0);
    #[cfg(fuzzing)]
    mangle(address, &mut buffer[..length]);
    length
}

/// A fuzzer's hook, which rewrites the bytes that were read at an address or a file's offset.
#[cfg(fuzzing)]
pub static MANGLER: std::sync::OnceLock<fn(u64, &mut [u8])> = std::sync::OnceLock::new();

#[cfg(fuzzing)]
pub fn mangle(address: u64, bytes: &mut [u8]) {
    if let Some(mangler) = MANGLER.get() {
        mangler(address, bytes);
    }
}

/// The value at `address`, if all of it is readable.
pub fn get<T: Plain>(address: u64) -> Option<T> {
    T::filled(|bytes| read(address, bytes) == bytes.len())
}

/// Whether the system lets the process read itself. A seccomp filter may not.
pub fn is_readable() -> bool {
    static PROBE: u8 = 1;
    get::<u8>((&raw const PROBE).expose_provenance() as u64).is_some()
}

/// A type that can be made from bytes.
///
/// # Safety
///
/// It has no padding, and any bytes are a valid value.
pub unsafe trait Plain: Copy {
    /// A value whose bytes `fill` writes, if that says it has.
    fn filled(fill: impl FnOnce(&mut [u8]) -> bool) -> Option<Self> {
        // SAFETY: zeros are a valid value.
        let mut value: Self = unsafe { std::mem::zeroed() };
        // SAFETY: with no padding every byte is initialised, and any may be written.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut((&raw mut value).cast(), size_of::<Self>()) };
        fill(bytes).then_some(value)
    }

    /// The value that starts at `offset` in `bytes`.
    fn at(bytes: &[u8], offset: u64) -> Option<Self> {
        let source = bytes.get(offset as usize..)?.get(..size_of::<Self>())?;
        // SAFETY: `source` is as long as the type, and any bytes are a valid value.
        Some(unsafe { source.as_ptr().cast::<Self>().read_unaligned() })
    }
}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: an integer, or an ELF record, which is integers with no padding.
        unsafe impl Plain for $name {}
    )*};
}
plain!(u8, u32, i32, u64, i64);
plain!(
    libc::Elf64_Ehdr,
    libc::Elf64_Phdr,
    libc::Elf64_Shdr,
    libc::Elf64_Sym
);

// SAFETY: it is integers that fill its 128 bytes.
unsafe impl Plain for libc::siginfo_t {}

// SAFETY: an array adds no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}
