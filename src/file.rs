//! Writes a file whole or not at all, so that no reader sees half of one.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Puts `contents` at `path` by renaming. A device or a pipe is written to, not replaced.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let is_public = mode & 0o044 != 0;
    if is_public && fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return OpenOptions::new()
            .append(true)
            .open(path)?
            .write_all(contents);
    }
    let unique = getrandom::u64().unwrap_or_else(|_| std::process::id().into());
    let draft = path.with_file_name(format!(".unhang-{unique:016x}.tmp"));
    let written = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(&draft)
        .and_then(|mut file| file.write_all(contents));
    written
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
