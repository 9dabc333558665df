"""Threads that really run at once share each kind of object. test_free_threaded.py runs this."""

import contextvars
import faulthandler
import gc
import io
import os
import sys
import threading
import weakref

import unhang
from unhang import _frames
from unhang.compat import tqdm

faulthandler.enable()
THREADS, ITEMS = 4, 3000


def together(work):
    start, results = threading.Barrier(THREADS), [None] * THREADS

    def run(index):
        start.wait()
        results[index] = work(index)

    threads = [threading.Thread(target=run, args=[index]) for index in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def a_queue_loses_no_item_and_no_task():
    queue = unhang.Queue(8)

    def work(index):
        taken = []
        for number in range(ITEMS):
            queue.put([index * ITEMS + number])
            taken += queue.get()
            queue.task_done()
            if number % 500 == index:
                queue.maxsize = number % 7
                gc.collect(0)
        queue.join()
        return taken

    assert sorted(item for taken in together(work) for item in taken) == [*range(THREADS * ITEMS)]
    assert queue.unfinished_tasks == 0


def a_map_has_many_readers_and_workers():
    own = contextvars.ContextVar("own")

    def apply(number):
        own.set(number)
        return [own.get()]

    with unhang.Pool(THREADS) as pool:
        results = pool.map(apply, unhang.prefetch(range(THREADS * ITEMS)))
        taken = together(lambda _: [number for (number,) in results])
    assert sorted(number for part in taken for number in part) == [*range(THREADS * ITEMS)]


def a_stream_is_closed_while_it_is_read():
    streams = [unhang.prefetch(([number] for number in range(20)), 2) for _ in range(150)]

    def work(index):
        for stream in streams:
            try:
                stream.close(None) if index == 0 and next(stream, None) else list(stream)
            except unhang.Closed:
                continue

    together(work)


def a_bar_counts_every_update():
    log = io.StringIO()
    with tqdm(file=log, show="all") as bar:
        items = iter(unhang.progress(range(ITEMS), disable=True))
        counts = together(lambda _: sum(bar.update() or 1 for _ in items))
        together(lambda _: [tqdm(file=log, show="all", leave=False).close() for _ in range(50)])
    assert bar.n == sum(counts) == ITEMS


def a_guard_ends_once():
    cleaned = []
    for _ in range(10):
        guard = unhang.guard(clean=lambda: cleaned.append(1))

        def work(index, guard=guard):
            try:
                while guard.step() and index:
                    pass
                guard.finish()
            except (unhang.Closed, ValueError):  # It has ended, or is ending.
                pass

        together(work)
    assert len(cleaned) == 10


def a_running_thread_is_looked_at():
    done = threading.Event()

    def numbers(depth):
        value = [depth]
        yield from numbers(depth - 1) if depth else value

    def spin():
        while not done.is_set():
            sum(numbers(5))

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    for _ in range(100):
        frame = _frames.innermost(thread.ident)
        repr(frame.f_locals)
        while frame.f_back:
            frame = frame.f_back
        assert frame.f_code is _frames.outermost(thread.ident).f_code
    done.set()
    thread.join()


def a_waiting_thread_frees_what_it_made():
    """Only the thread that made an object may free it, and this one waits for just that."""
    given, freed = unhang.Queue(), unhang.Queue()

    class Slot:
        pass

    def produce():
        slot = Slot()
        weakref.finalize(slot, freed.put, "freed")
        given.put(slot)
        del slot
        given.put(None)
        given.put(freed.get(timeout=60))

    thread = threading.Thread(target=produce, daemon=True)
    gc.disable()
    thread.start()
    held = [given.get(), given.get()]
    held.clear()
    assert given.get() == "freed"
    gc.enable()
    thread.join()


def a_fork_finds_no_lock_held():
    queue, pool = unhang.Queue(), unhang.Pool(1)

    def work(index):
        for _ in range(300 if index else 5):
            if index:
                queue.put(pool.submit(list))
                queue.get().result()
            elif pid := os.fork():
                assert os.waitpid(pid, 0)[1] == 0
            else:
                try:
                    queue.put(1)
                except unhang.Forked:
                    os._exit(unhang.Pool(1).submit(int).result())
                os._exit(1)
        return True

    assert all(together(work))
    pool.shutdown()


a_queue_loses_no_item_and_no_task()
a_map_has_many_readers_and_workers()
a_stream_is_closed_while_it_is_read()
a_bar_counts_every_update()
a_guard_ends_once()
a_running_thread_is_looked_at()
a_waiting_thread_frees_what_it_made()
a_fork_finds_no_lock_held()
print("GIL:", sys._is_gil_enabled())
