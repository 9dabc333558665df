//! What the kernel knows of a file system.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Whether the one that holds `path` has a size, and no room left.
pub fn is_full(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else {
        return false;
    };
    let mut found = MaybeUninit::<libc::statvfs>::zeroed();
    // SAFETY: a C string, and `found` is valid when zeroed.
    let found = unsafe {
        libc::statvfs(path.as_ptr(), found.as_mut_ptr());
        found.assume_init()
    };
    found.f_blocks != 0 && found.f_bavail == 0
}

/// The names in a folder that are numbers. `read_dir` would hold a descriptor among the program's own.
pub fn numbers_in(folder: &File) -> Vec<u32> {
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 19;
    let (fd, mut numbers, mut buffer) = (folder.as_raw_fd(), Vec::new(), [0u8; 8192]);
    loop {
        // SAFETY: the kernel writes only within `buffer`.
        let filled =
            unsafe { libc::syscall(libc::SYS_getdents64, fd, buffer.as_mut_ptr(), buffer.len()) };
        if filled <= 0 {
            return numbers;
        }
        let mut rest = &buffer[..filled as usize];
        while let Some(&[low, high]) = rest.get(LENGTH_AT..LENGTH_AT + 2) {
            let name = CStr::from_bytes_until_nul(&rest[NAME_AT..]).unwrap_or_default();
            numbers.extend(name.to_str().ok().and_then(|it| it.parse::<u32>().ok()));
            rest = &rest[u16::from_ne_bytes([low, high]).into()..];
        }
    }
}
