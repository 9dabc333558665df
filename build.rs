//! Compiles the MPI wrappers for both ABIs, which needs no MPI. Gives the shared library its SONAME,
//! and keeps it mapped after `dlclose`, as its threads and exit handlers may outlive the handle.

fn main() {
    for path in ["build.rs", "bindings/mpi", "bindings/cpp/unhang/mpi.h"] {
        println!("cargo::rerun-if-changed={path}");
    }
    for abi in ["OPEN_MPI", "MPICH"] {
        let mut build = cc::Build::new();
        let folder = std::env::var("OUT_DIR").expect("cargo sets OUT_DIR");
        build.includes(["include", "bindings/cpp"]);
        build.file("bindings/mpi/interposer.c").define(abi, "1");
        build.out_dir(format!("{folder}/{abi}")).std("gnu11");
        build.flag("-fno-plt");
        // Or every tool that sets CC would have the whole crate built again.
        build.emit_rerun_if_env_changed(false);
        build.compile(&format!("unhang_{}", abi.to_lowercase()));
    }
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libunhang.so.0");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
