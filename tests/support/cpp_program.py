"""Builds a C++ program against the installed package, which needs neither Rust nor CMake."""

import os
from pathlib import Path

import unhang
from support import run_ok


def build_cpp(source, directory):
    program, library = directory / source.stem, Path(unhang.get_library())
    options = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{unhang.get_include()}"]
    linking = [library, f"-Wl,-rpath,{library.parent}", "-ldl"]
    run_ok([os.environ.get("CXX", "c++"), *options, source, *linking, "-o", program], timeout=100)
    return program
