//! Turns C arguments into Rust values and back. NULL and bad values give an error that names the
//! argument. Each function needs its pointers to be NULL or valid for the type or size given.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::time::Duration;

use super::status::{UNHANG_FOREVER, UNHANG_ZERO};
use crate::{Error, Result, text};

/// No struct will grow past this, so a larger `size` is an uninitialised one.
///
/// cbindgen:ignore
const LARGEST_STRUCT: usize = 64 * 1024;

/// A C struct whose first field is `size`.
///
/// # Safety
/// It is `repr(C)`, starts with a `usize`, has no padding, and all zeros is a valid value.
pub(super) unsafe trait SizedStruct: Copy {}

#[cold]
pub(super) fn null(name: &str) -> Error {
    Error::invalid(format!("{name} is NULL; pass a valid pointer"))
}

#[inline]
pub(super) unsafe fn handle<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the module's rule.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

#[inline]
pub(super) unsafe fn out<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the module's rule.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

/// An array that comes with its length. `names` are those of the two fields.
pub(super) unsafe fn array<'a, T>(
    first: *const T,
    count: usize,
    most: usize,
    names: [&str; 2],
) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if count > most => Err(Error::invalid(format!(
            "{} is {count}; give at most {most}",
            names[1]
        ))),
        _ if first.is_null() => Err(null(names[0])),
        // SAFETY: the module's rule.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
    }
}

/// The place for a new handle. It holds NULL until the call succeeds.
pub(super) unsafe fn new_handle<'a, T>(pointer: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    // SAFETY: the module's rule.
    Ok(unsafe { out(pointer, name) }?.write(std::ptr::null_mut()))
}

pub(super) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// The body of a `_free` function, for a pointer from [`into_handle`].
pub(super) unsafe fn free<T>(pointer: *mut T) {
    super::boundary::call(|| {
        // SAFETY: the module's rule, and the caller gives the handle up.
        drop((!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer) }));
        Ok(())
    });
}

/// A copy of a C string: mended if it is not UTF-8, and cut beyond 64 KiB.
pub(super) unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the module's rule.
    let bytes = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes())?;
    let enough = &bytes[..bytes.len().min(text::MESSAGE_LIMIT + 1)];
    Some(text::cut(
        String::from_utf8_lossy(enough).into_owned(),
        text::MESSAGE_LIMIT,
    ))
}

/// A failure's message. NULL is accepted, as refusing it would lose the failure.
pub(super) unsafe fn message(pointer: *const c_char) -> String {
    // SAFETY: the module's rule.
    unsafe { text(pointer) }.unwrap_or_else(|| "failed with no message".into())
}

/// `text` as a C string in a fixed field, cut and marked if need be.
pub(super) fn text_field<const N: usize>(text: &str) -> [c_char; N] {
    let mut field = [0; N];
    let text = text::cut(text.replace('\0', " "), N - 1);
    field
        .iter_mut()
        .zip(text.bytes())
        .for_each(|(place, byte)| *place = byte as c_char);
    field
}

/// Writes what fits of `text` into a caller's buffer, and its whole length, as `snprintf` does.
pub(super) unsafe fn text_out(
    text: &str,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> Result<()> {
    if capacity > 0 {
        if buffer.is_null() {
            return Err(null("buffer"));
        }
        let fits = text::prefix(text, capacity - 1);
        // SAFETY: the buffer holds `capacity` bytes, which is more than `fits` has.
        unsafe {
            buffer.copy_from_nonoverlapping(fits.as_ptr().cast(), fits.len());
            buffer.add(fits.len()).write(0);
        }
    }
    if !length.is_null() {
        // SAFETY: the module's rule.
        unsafe { length.write(text.len()) };
    }
    Ok(())
}

unsafe fn struct_size<T>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: every such struct starts with its size.
    let size = *unsafe { handle(pointer.cast::<usize>(), name) }?;
    // A size that ends inside a field would give half a pointer.
    if size == 0 || size > LARGEST_STRUCT || size % size_of::<usize>() != 0 {
        return Err(Error::invalid(format!(
            "{name}->size is {size}; set it to the struct's sizeof ({})",
            size_of::<T>()
        )));
    }
    Ok(size)
}

/// A copy of a caller's struct, older or newer than ours. NULL gives all zeros.
pub(super) unsafe fn read_struct<T: SizedStruct>(pointer: *const T, name: &str) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    if !pointer.is_null() {
        // SAFETY: the module's rule: the struct is as long as its size says.
        let given = unsafe {
            std::slice::from_raw_parts(pointer.cast::<u8>(), struct_size(pointer, name)?)
        };
        let (known, tail) = given.split_at(given.len().min(size_of::<T>()));
        if tail.iter().any(|&byte| byte != 0) {
            return Err(Error::invalid(format!(
                "{name} sets fields that unhang {} does not know; leave them zero, or upgrade the library",
                env!("CARGO_PKG_VERSION")
            )));
        }
        // SAFETY: `known` is no longer than a `T`.
        unsafe {
            value
                .as_mut_ptr()
                .cast::<u8>()
                .copy_from_nonoverlapping(known.as_ptr(), known.len())
        };
    }
    // SAFETY: each field is zero, or as the caller set it.
    Ok(unsafe { value.assume_init() })
}

/// Fills a caller's struct, older or newer than ours, and leaves its `size` alone.
pub(super) unsafe fn write_struct<T: SizedStruct>(
    pointer: *mut T,
    name: &str,
    value: T,
) -> Result<()> {
    // SAFETY: the module's rule: the struct is as long as its size says.
    unsafe {
        let size = struct_size(pointer, name)?;
        let bytes = pointer.cast::<u8>();
        bytes.write_bytes(0, size);
        bytes.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        pointer.cast::<usize>().write(size);
    }
    Ok(())
}

/// A timeout argument. `UNHANG_FOREVER` is `Duration::MAX`.
#[inline]
pub(super) fn timeout(milliseconds: i64, name: &str) -> Result<Duration> {
    match milliseconds {
        UNHANG_FOREVER => Ok(Duration::MAX),
        0.. => Ok(Duration::from_millis(milliseconds.unsigned_abs())),
        _ => Err(negative(milliseconds, name)),
    }
}

#[cold]
fn negative(milliseconds: i64, name: &str) -> Error {
    Error::invalid(format!(
        "{name} is {milliseconds}; pass milliseconds that are not negative, or UNHANG_FOREVER"
    ))
}

/// A limit in an options struct, or `None` for the default.
pub(super) fn limit(milliseconds: i64, name: &str) -> Result<Option<Duration>> {
    match milliseconds {
        0 => Ok(None),
        UNHANG_ZERO => Ok(Some(Duration::ZERO)),
        _ => timeout(milliseconds, name).map(Some),
    }
}

/// Refuses flags that the call does not know.
pub(super) fn flags(given: u64, known: u64, name: &str) -> Result<u64> {
    match given & !known {
        0 => Ok(given),
        unknown => Err(Error::invalid(format!(
            "{name} has the unknown bits {unknown:#x}; only {known:#x} apply here"
        ))),
    }
}
