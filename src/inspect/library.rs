//! Tells a library's frame from the user's, by where its code is installed and by well-known names.

use std::path::Path;

use super::snapshot::Frame;

const PACKAGES: [&str; 2] = ["/site-packages/", "/dist-packages/"];
/// Wherever the package is.
const OWN_FILES: [&str; 2] = ["/unhang/_", "/unhang/torch/_"];
const STANDARD_LIBRARY: [&str; 2] = ["/lib/python3.", "/lib64/python3."];
const SYSTEM_FOLDERS: [&str; 7] = [
    "/lib/",
    "/lib64/",
    "/usr/lib/",
    "/usr/lib64/",
    "/usr/local/lib/",
    "/usr/local/cuda",
    "[vdso]",
];
/// Runtimes and engines, which clusters and conda install anywhere.
const MODULES: &str = "ld-linux libc.so libc-2. libpthread libstdc++ libc++ libgcc_s libgomp \
    libomp libiomp libffi libasan libtsan python3 libpython libunhang libtorch libc10 libgloo \
    libmpi libopen-pal libopen-rte libpmix libucp libucs libuct libfabric libnccl libcuda \
    libcublas libcudnn libmkl libopenblas libtbb mca_";
/// Headers and crates, whose code is compiled into the user's own module.
const SOURCES: &str = "/usr/include/ /include/c++/ /include/unhang /include/torch/ /include/c10/ \
    /include/ATen/ /rustc/ /rustlib/ /.cargo/registry/";
const NAMESPACES: &str = "std:: core:: alloc:: __gnu_cxx:: __gthread_ __rust unhang:: c10:: c10d::";

pub fn has_python_file(path: &str) -> bool {
    let mut folders = PACKAGES.iter().chain(&STANDARD_LIBRARY);
    path.starts_with("<frozen ")
        || OWN_FILES.iter().any(|it| path.contains(it))
        || folders.any(|it| path.contains(it))
}

pub fn has_module(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let path = path.to_string_lossy();
    has_python_file(&path)
        || SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it))
        || MODULES.split(' ').any(|it| name.starts_with(it))
}

/// Whether it is unhang's own, whose frames are in every process and whose lines help no user.
pub fn is_own_module(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b"libunhang.so")
}

/// Whether it only carries work to the user's code: unhang's own, or a standard executor's.
pub fn is_plumbing(frame: &Frame) -> bool {
    let file = frame.file.as_deref().unwrap_or_default();
    let carriers = ["/concurrent/futures/thread.py", "/threading.py"];
    OWN_FILES.iter().any(|it| file.contains(it))
        || frame.is_library && carriers.iter().any(|it| file.ends_with(it))
        || (frame.module.as_deref()).is_some_and(|it| is_own_module(Path::new(it)))
}

pub fn has_function(name: &str, file: Option<&str>) -> bool {
    let (name, file) = (name.trim_start_matches('<'), file.unwrap_or_default());
    name == "_start"
        || NAMESPACES.split(' ').any(|it| name.starts_with(it))
        || SOURCES.split(' ').any(|it| file.contains(it))
}
