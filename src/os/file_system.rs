//! What the kernel knows of a file system.

use std::ffi::CString;
use std::mem::MaybeUninit;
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
