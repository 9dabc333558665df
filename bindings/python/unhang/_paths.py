"""Where C and C++ builds find the library that this package carries."""

import os

from unhang import _native

_PREFIX = os.path.dirname(os.path.abspath(__file__))


def get_include() -> str:
    """The folder that holds unhang.h, unhang_cdef.h and the C++ headers."""
    return os.path.join(_PREFIX, "include")


def get_library() -> str:
    """The path of the libunhang that this process has loaded, for ctypes, cffi or a linker."""
    return os.path.abspath(_native.library_path())


def get_cmake_dir() -> str:
    """The value of `unhang_DIR` for CMake's `find_package(unhang)`."""
    return os.path.join(_PREFIX, "lib", "cmake", "unhang")
