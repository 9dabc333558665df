"""A queue, a pool, a bar and a guard through plain ctypes, with no extension module.

    python squares.py [PATH_OF_LIBUNHANG]

Workers put squares into a queue, and the main thread adds them up.
"""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p

COUNT = 100
OK, FOREVER = 0, 2**63 - 1
Hook = ctypes.CFUNCTYPE(c_int32, c_void_p)


def load(path=None):
    """By SONAME first: a process that already has the library must not get a second copy."""
    try:
        return ctypes.CDLL("libunhang.so.0")
    except OSError:
        if path is None:
            raise
        return ctypes.CDLL(path)


def options(**fields):
    """A pointer to the first fields of an options struct. The library fills in the rest."""

    class Options(ctypes.Structure):
        _fields_ = [("size", c_size_t), *((name, type(value)) for name, value in fields.items())]

    return byref(Options(ctypes.sizeof(Options), *fields.values()))


def check(lib, status):
    if status != OK:
        lib.unhang_last_error.restype = c_char_p
        raise RuntimeError(lib.unhang_last_error().decode())


def alive(lib):
    census, length = c_void_p(), c_size_t()
    check(lib, lib.unhang_census_new(byref(census)))
    lib.unhang_census_json(census, None, c_size_t(0), byref(length))
    text = ctypes.create_string_buffer(length.value + 1)
    lib.unhang_census_json(census, text, c_size_t(len(text)), None)
    lib.unhang_census_free(census)
    return [entry["name"] for entry in json.loads(text.value) if entry["kind"] != "thread"]


def square(n):
    return n * n


def add_squares(lib, guard):
    producer, consumer, pool, bar, item = (c_void_p() for _ in range(5))

    @Hook
    def job(n):
        # ctypes would only print an exception, and the consumer would wait for ever.
        try:
            lib.unhang_producer_put(producer, c_void_p(square(n)), c_int64(FOREVER))
        except BaseException as error:
            lib.unhang_producer_fail(producer, repr(error).encode())
        return OK

    try:
        check(lib, lib.unhang_queue_new(None, byref(producer), byref(consumer)))
        check(lib, lib.unhang_pool_new(options(workers=c_size_t(2)), byref(pool)))
        bar_options = options(label=c_char_p(b"squares"), total=c_uint64(COUNT))
        check(lib, lib.unhang_progress_new(bar_options, byref(bar)))
        print("alive:", *alive(lib))
        for n in range(1, COUNT + 1):
            check(lib, lib.unhang_pool_submit(pool, job, c_void_p(n), None, None))
        total = 0
        for _ in range(COUNT):
            check(lib, lib.unhang_consumer_get(consumer, byref(item), c_int64(FOREVER)))
            total += item.value
            lib.unhang_progress_add(bar, c_uint64(1))
            check(lib, lib.unhang_guard_step(guard))
        return total
    except BaseException as error:
        # First, so that the error is printed and the deadline covers the clean-up.
        lib.unhang_guard_fail(guard, str(error).encode())
        raise SystemExit(1) from None
    finally:
        # Signal, wait, free. No worker may outlive `job`, or the producer that it uses.
        lib.unhang_consumer_free(consumer)
        lib.unhang_pool_cancel(pool)
        lib.unhang_pool_wait(pool, c_int64(FOREVER))
        lib.unhang_pool_free(pool)
        lib.unhang_producer_free(producer)
        lib.unhang_progress_free(bar)


def main(lib):
    @Hook
    def clean(context):
        print("clean: this is where a trainer destroys its process group")
        return OK

    guard = c_void_p()
    check(lib, lib.unhang_guard_new(options(clean=clean), byref(guard)))
    print("sum:", add_squares(lib, guard))
    check(lib, lib.unhang_guard_finish(guard))
    lib.unhang_guard_free(guard)
    print("alive:", *alive(lib))


if __name__ == "__main__":
    main(load(*sys.argv[1:]))
