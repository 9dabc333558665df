//! Statuses, and the constants that every object shares.

use std::ffi::c_char;

use crate::Status;

/// What a call that can fail returns: `UNHANG_OK`, or one of the statuses after it.
pub type unhang_status = i32;

/// Success.
pub const UNHANG_OK: unhang_status = 0;
/// The clean end of a stream.
pub const UNHANG_CLOSED: unhang_status = 1;
/// The object was cancelled.
pub const UNHANG_CANCELLED: unhang_status = 2;
/// The time ran out. The call may be made again.
pub const UNHANG_TIMEOUT: unhang_status = 3;
/// User code, or another rank, failed.
pub const UNHANG_FAILED: unhang_status = 4;
/// An argument or a variable is wrong.
pub const UNHANG_INVALID: unhang_status = 5;
/// This machine or this job lacks what the call needs.
pub const UNHANG_UNAVAILABLE: unhang_status = 6;
/// The system refused a thread, memory or a descriptor.
pub const UNHANG_EXHAUSTED: unhang_status = 7;
/// The handle was inherited through fork. It can only be freed.
pub const UNHANG_FORKED: unhang_status = 8;
/// Initialisers wait for each other.
pub const UNHANG_CYCLE: unhang_status = 9;
/// The ranks have agreed to stop at this step. This is no error.
pub const UNHANG_STOP: unhang_status = 10;
/// A bug in unhang.
pub const UNHANG_INTERNAL: unhang_status = 11;

/// The first number of this header's version. `unhang_version` gives the library's.
pub const UNHANG_VERSION_MAJOR: u32 = 0;
/// Its second number.
pub const UNHANG_VERSION_MINOR: u32 = 1;
/// Its third number.
pub const UNHANG_VERSION_PATCH: u32 = 0;
/// The three as one: major * 10000 + minor * 100 + patch.
pub const UNHANG_VERSION_NUMBER: u32 = 100;

/// cbindgen:ignore
const _: () = {
    const fn is(number: u32, text: &str) -> bool {
        matches!(u32::from_str_radix(text, 10), Ok(read) if read == number)
    }
    assert!(
        is(UNHANG_VERSION_MAJOR, env!("CARGO_PKG_VERSION_MAJOR"))
            && is(UNHANG_VERSION_MINOR, env!("CARGO_PKG_VERSION_MINOR"))
            && is(UNHANG_VERSION_PATCH, env!("CARGO_PKG_VERSION_PATCH"))
            && UNHANG_VERSION_NUMBER
                == UNHANG_VERSION_MAJOR * 10000 + UNHANG_VERSION_MINOR * 100 + UNHANG_VERSION_PATCH
    );
};

/// A timeout or a limit that never runs out.
pub const UNHANG_FOREVER: i64 = 9223372036854775807;
/// A real zero, in an options field where 0 means the default.
pub const UNHANG_ZERO: i64 = -2147483647;
/// A number that is not known.
pub const UNHANG_UNKNOWN: i32 = -1;

/// cbindgen:ignore
const _: () = assert!(
    Status::Closed as i32 == UNHANG_CLOSED
        && Status::Cancelled as i32 == UNHANG_CANCELLED
        && Status::Timeout as i32 == UNHANG_TIMEOUT
        && Status::Failed as i32 == UNHANG_FAILED
        && Status::Invalid as i32 == UNHANG_INVALID
        && Status::Unavailable as i32 == UNHANG_UNAVAILABLE
        && Status::Exhausted as i32 == UNHANG_EXHAUSTED
        && Status::Forked as i32 == UNHANG_FORKED
        && Status::Cycle as i32 == UNHANG_CYCLE
        && Status::Internal as i32 == UNHANG_INTERNAL
);

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// A status's name, such as "UNHANG_CLOSED", or "unknown status". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn unhang_status_name(status: unhang_status) -> *const c_char {
    match status {
        UNHANG_OK => c"UNHANG_OK",
        UNHANG_CLOSED => c"UNHANG_CLOSED",
        UNHANG_CANCELLED => c"UNHANG_CANCELLED",
        UNHANG_TIMEOUT => c"UNHANG_TIMEOUT",
        UNHANG_FAILED => c"UNHANG_FAILED",
        UNHANG_INVALID => c"UNHANG_INVALID",
        UNHANG_UNAVAILABLE => c"UNHANG_UNAVAILABLE",
        UNHANG_EXHAUSTED => c"UNHANG_EXHAUSTED",
        UNHANG_FORKED => c"UNHANG_FORKED",
        UNHANG_CYCLE => c"UNHANG_CYCLE",
        UNHANG_STOP => c"UNHANG_STOP",
        UNHANG_INTERNAL => c"UNHANG_INTERNAL",
        _ => c"unknown status",
    }
    .as_ptr()
}
