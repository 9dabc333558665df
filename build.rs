//! Gives the shared library its SONAME, and keeps it mapped after `dlclose`, as its threads and
//! exit handlers may outlive the handle.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libunhang.so.0");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
