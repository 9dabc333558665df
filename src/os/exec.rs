//! Replaces this process with another program, which keeps its signals' dispositions and mask.

use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// `arguments` start with the program's name, and `variables` are `NAME=value`. It returns only if
/// it has failed.
pub fn replace(program: &Path, arguments: Vec<OsString>, variables: Vec<OsString>) -> io::Error {
    let text = |word: OsString| CString::new(word.into_vec()).unwrap_or_default();
    let lists = [arguments, variables].map(|list| list.into_iter().map(text).collect::<Vec<_>>());
    let [arguments, variables] = lists.each_ref().map(|list| {
        let words = list.iter().map(|word| word.as_ptr());
        words.chain([std::ptr::null()]).collect::<Vec<_>>()
    });
    let program = text(program.into());
    // SAFETY: C strings, in lists that end with NULL.
    unsafe { libc::execve(program.as_ptr(), arguments.as_ptr(), variables.as_ptr()) };
    io::Error::last_os_error()
}
