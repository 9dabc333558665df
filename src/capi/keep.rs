//! What an engine may go on using after a failure, kept for the rest of the process.

use std::ffi::c_void;
use std::sync::Mutex;

use super::boundary::call;
use crate::os::fork::PerProcess;
use crate::os::loader;
use crate::sync::plain::lock;

/// cbindgen:ignore
static KEPT: PerProcess<Mutex<Vec<usize>>> = PerProcess::new();

/// Keeps what is at `address` until the process ends. An object that must never be destroyed stays
/// where a leak checker can see it, and the shared library that has a function stays loaded.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_keep_until_exit(address: *const c_void) {
    call(|| {
        loader::keep_loaded(address as usize);
        lock(KEPT.get()).push(address as usize);
        Ok(())
    });
}
