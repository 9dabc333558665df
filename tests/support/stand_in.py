"""Builds the stand-in CUDA driver, and controls it from a process that has loaded it.

A test calls `build`, and starts a child with the variables that it gives. The rest is the child's.
"""

import ctypes
import functools
import os
import subprocess
import time
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

HERE = Path(__file__).resolve().parent

DO_NOTHING, OUT_OF_MEMORY, DEINITIALIZED, STUB_LIBRARY = -1, 2, 4, 34
NO_DEVICE, ILLEGAL_ADDRESS = 100, 700


def build(directory, *flags):
    """Compiles the driver into `directory`, and gives the variables that make a child load it."""
    library = Path(directory) / "libcuda.so.1"
    options = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    options += ["-Wl,-soname,libcuda.so.1,-z,nodelete", *flags]
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, *options, HERE / "stand_in.c", "-o", library], check=True, timeout=60)
    paths = {"LD_LIBRARY_PATH": directory, "PYTHONPATH": HERE}
    return {
        name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
        for name, path in paths.items()
    }


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def _control(name, result, *arguments):
    def call(*values):
        return ctypes.CFUNCTYPE(result, *arguments)((f"stand_in_{name}", driver()))(
            *(value.encode() if isinstance(value, str) else value for value in values)
        )

    return call


# Each is described in stand_in_controls.h.
new_stream = _control("new_stream", c_void_p, c_int)
stall = _control("stall", c_int, c_void_p)
finish = _control("finish", c_int, c_int)
hold_copies = _control("hold_copies", c_int, c_int)
synchronize = _control("synchronize", c_int, c_void_p)
settle = _control("settle", c_int)
make_blocking = _control("make_blocking", c_int, c_void_p)
capture = _control("capture", c_int, c_void_p, c_int)
inject = _control("inject", c_int, c_char_p, c_int, c_int)
break_context = _control("break", c_int, c_int)
current_device = _control("current_device", c_int)
count = _control("count", c_int64, c_char_p)
_read = _control("read", c_int, c_void_p, c_void_p, c_void_p, c_size_t)

_buffers_in_use = []


def launch_read(stream, address, nbytes):
    """Launches a kernel that reads device memory. Gives a function that waits for what it saw."""
    seen = ctypes.create_string_buffer(nbytes)
    _buffers_in_use.append(seen)
    _read(stream, seen, address, nbytes)

    def result():
        assert synchronize(stream) == 0
        return seen.raw

    return result


def allocated():
    kinds = ("pinned_bytes", "device_bytes", "streams", "events", "context_0", "context_1")
    return {kind: count(kind) for kind in kinds if count(kind)}


def assert_clean(timeout=20):
    """Everything is freed and the census is empty. A feed's own thread does that, so this waits."""
    import unhang

    end = time.monotonic() + timeout
    while left := allocated() or unhang.census():
        assert time.monotonic() < end, f"still allocated: {left}"
        time.sleep(0.002)


class _OnHost:
    """Relabels a real device capsule as a CPU one, once the default stream has its bytes."""

    def __init__(self, view):
        self.view = view

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, *, max_version=None, **_):
        capsule = self.view.__dlpack__(stream=1, max_version=max_version)
        assert synchronize(1) == 0
        pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
        name, offset = (b"dltensor_versioned", 40) if max_version else (b"dltensor", 8)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
        device = (c_int * 2).from_address(tensor + offset)
        assert tuple(device) == self.view.__dlpack_device__() and device[0] == 2
        device[:] = 1, 0
        return capsule


def from_dlpack(view, consumer=None):
    """Stands for `torch.from_dlpack` on a device view. The tensor has the feed's real deleter."""
    if consumer is None:
        import torch as consumer
    return consumer.from_dlpack(_OnHost(view))
