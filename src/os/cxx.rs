//! The C++ exception that this thread is handling, for a program that has none of our headers.
//!
//! It uses only what the program's C++ runtime exports. The text needs libstdc++.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::mem::MaybeUninit;

use super::imports;

type Pointer = *const c_void;

/// The start of a `std::type_info`.
#[repr(C)]
struct TypeInfo {
    methods: Pointer,
    name: *const c_char,
}

/// A `std::exception_ptr` is returned through memory, and so is a struct of this size.
#[repr(C)]
struct ExceptionPointer(Pointer, MaybeUninit<[Pointer; 3]>);

/// The address of `std::set_terminate`, if the process has a C++ runtime.
pub fn set_terminate() -> Option<usize> {
    imports::find(c"_ZSt13set_terminatePFvvE")
}

/// The runtime's function of this name, whose type must be `F`.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller knows its type.
    imports::find(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

fn current_type() -> Option<&'static TypeInfo> {
    type Get = unsafe extern "C" fn() -> *const TypeInfo;
    // SAFETY: the Itanium C++ ABI gives this signature. It returns NULL, or static data.
    unsafe { function::<Get>(c"__cxa_current_exception_type")?().as_ref() }
}

/// Such as `std::length_error`.
pub fn exception_type() -> Option<String> {
    // SAFETY: a type's name is a C string.
    let name = unsafe { CStr::from_ptr(current_type()?.name) }.to_string_lossy();
    let name = name.trim_start_matches('*');
    let symbol = cpp_demangle::Symbol::new(name).ok();
    let plain = symbol.and_then(|symbol| symbol.demangle().ok());
    Some(plain.unwrap_or_else(|| name.to_owned()))
}

/// Its `what()`, which is the program's code, or the C string that was thrown.
pub fn exception_text() -> Option<String> {
    type Current = unsafe extern "C" fn() -> ExceptionPointer;
    type Catches = unsafe extern "C" fn(usize, &TypeInfo, &mut Pointer, c_uint) -> bool;
    type What = unsafe extern "C" fn(Pointer) -> *const c_char;
    const CATCHES: &CStr = c"_ZNK10__cxxabiv117__class_type_info10__do_catchEPKSt9type_infoPPvj";
    let thrown = current_type()?;
    // SAFETY: the signatures are those of the mangled names. `__do_catch` is how a catch clause
    // finds the `std::exception` in an object, and `what` follows that class's two destructors.
    unsafe {
        let current = function::<Current>(c"_ZSt17current_exceptionv")?;
        let mut object = Some(current().0).filter(|it| !it.is_null())?;
        let text = if CStr::from_ptr(thrown.name) == c"PKc" {
            *object.cast::<*const c_char>()
        } else {
            let base = imports::find(c"_ZTISt9exception")?;
            function::<Catches>(CATCHES)?(base, thrown, &mut object, 1).then_some(())?;
            (*(*object.cast::<*const What>()).add(2))(object)
        };
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}
