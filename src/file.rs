//! Reads and writes files from inside a job, never through a descriptor that the program may take.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::os::file_system;
use crate::os::unshared::Unshared;

pub fn open(path: impl AsRef<Path>) -> io::Result<Unshared<File>> {
    Unshared::briefly(File::open(path)?)
}

pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The names in a folder of /proc that are numbers.
pub fn numbers_in(folder: impl AsRef<Path>) -> io::Result<Vec<u32>> {
    Ok(file_system::numbers_in(open(folder)?.get()?))
}

/// Puts `contents` at `path` by renaming, so that no reader sees half of it. A device or a pipe is
/// written to, not replaced.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let write = |file| Unshared::<File>::briefly(file)?.write_all(contents);
    let is_public = mode & 0o044 != 0;
    if is_public && fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return write(OpenOptions::new().append(true).open(path)?);
    }
    let unique = getrandom::u64().unwrap_or_else(|_| std::process::id().into());
    let draft = path.with_file_name(format!(".unhang-{unique:016x}.tmp"));
    let written = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(&draft)
        .and_then(write);
    written
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
