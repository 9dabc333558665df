"""A queue, a pool, a bar and a guard through plain cffi, on the declarations in unhang_cdef.h.

    python squares.py PREFIX

PREFIX is where unhang is installed. Workers put squares into a queue, and the main thread adds
them up.
"""

import contextlib
import sys
from pathlib import Path

import cffi

COUNT = 100
ffi = cffi.FFI()


def load(prefix):
    ffi.cdef(Path(prefix, "include/unhang_cdef.h").read_text())
    # By SONAME first: a process that already has the library must not get a second copy.
    with contextlib.suppress(OSError):
        return ffi.dlopen("libunhang.so.0")
    return ffi.dlopen(str(next(Path(prefix).glob("lib*/libunhang.so.0"), "libunhang.so.0")))


def sized(struct, **fields):
    return ffi.new(f"{struct} *", {"size": ffi.sizeof(struct), **fields})


def check(lib, status):
    if status != lib.UNHANG_OK:
        raise RuntimeError(ffi.string(lib.unhang_last_error()).decode())


def make(lib, function, arguments, *types):
    """Calls a `_new` function, and returns its handles."""
    places = [ffi.new(f"{name} **") for name in types]
    check(lib, function(*arguments, *places))
    return [place[0] for place in places]


def alive(lib):
    (census,) = make(lib, lib.unhang_census_new, [], "unhang_census")
    entry, names = sized("unhang_stats"), []
    for index in range(lib.unhang_census_count(census)):
        lib.unhang_census_get(census, index, entry)
        if entry.kind != lib.UNHANG_KIND_THREAD:
            names.append(ffi.string(entry.name).decode())
    lib.unhang_census_free(census)
    return names


def square(n):
    return n * n


def add_squares(lib, guard, clean_up):
    @ffi.callback("unhang_hook_fn")
    def job(context):
        # cffi would only print an exception, and the consumer would wait for ever.
        try:
            item = ffi.cast("void *", square(int(ffi.cast("uintptr_t", context))))
            lib.unhang_producer_put(producer, item, lib.UNHANG_FOREVER)
        except BaseException as error:
            lib.unhang_producer_fail(producer, repr(error).encode())
        return lib.UNHANG_OK

    def stop(job):
        """Signal, wait, free. No worker may outlive `job`, or the producer that it uses."""
        lib.unhang_consumer_cancel(consumer)
        lib.unhang_pool_cancel(pool)
        lib.unhang_pool_wait(pool, lib.UNHANG_FOREVER)
        lib.unhang_pool_free(pool)

    ends = "unhang_producer", "unhang_consumer"
    producer, consumer = make(lib, lib.unhang_queue_new, [ffi.NULL], *ends)
    clean_up.callback(lib.unhang_producer_free, producer)
    clean_up.callback(lib.unhang_consumer_free, consumer)
    (pool,) = make(
        lib, lib.unhang_pool_new, [sized("unhang_pool_options", workers=2)], "unhang_pool"
    )
    clean_up.callback(stop, job)
    label = ffi.new("char[]", b"squares")
    bar_options = sized("unhang_progress_options", label=label, total=COUNT)
    (bar,) = make(lib, lib.unhang_progress_new, [bar_options], "unhang_progress")
    clean_up.callback(lib.unhang_progress_free, bar)
    print("alive:", *alive(lib))

    for n in range(1, COUNT + 1):
        check(lib, lib.unhang_pool_submit(pool, job, ffi.cast("void *", n), ffi.NULL, ffi.NULL))
    item, total = ffi.new("void **"), 0
    for _ in range(COUNT):
        check(lib, lib.unhang_consumer_get(consumer, item, lib.UNHANG_FOREVER))
        total += int(ffi.cast("uintptr_t", item[0]))
        lib.unhang_progress_add(bar, 1)
        check(lib, lib.unhang_guard_step(guard))
    return total


def main(lib):
    @ffi.callback("unhang_hook_fn")
    def clean(context):
        print("clean: this is where a trainer destroys its process group")
        return lib.UNHANG_OK

    guard_options = sized("unhang_guard_options", clean=clean)
    (guard,) = make(lib, lib.unhang_guard_new, [guard_options], "unhang_guard")
    with contextlib.ExitStack() as clean_up:
        try:
            print("sum:", add_squares(lib, guard, clean_up))
        except BaseException as error:
            # First, so that the error is printed and the deadline covers the clean-up.
            lib.unhang_guard_fail(guard, str(error).encode())
            raise SystemExit(1) from None
    check(lib, lib.unhang_guard_finish(guard))
    lib.unhang_guard_free(guard)
    print("alive:", *alive(lib))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(load(sys.argv[1]))
