"""Each of the feed's waits keeps bytes right. `sabotage` makes the driver skip one of them."""

import sys

import stand_in
from stand_in import count, finish, launch_read, settle, stall
from unhang.cuda import Feed

from .tools import SIZE, filled, in_thread, listing, pattern, read, scenario


def sabotage(function, skip=0):
    if "sabotage" in sys.argv:
        stand_in.inject(function, stand_in.DO_NOTHING, skip)


@scenario
def consumer_waits_for_the_copy():
    feed, stream = Feed(0, SIZE), stand_in.new_stream(0)
    stand_in.hold_copies(True)
    filled(feed, 7).submit()
    sabotage("cuStreamWaitEvent")
    seen = read(feed.next(0), stream)
    settle()
    stand_in.hold_copies(False)
    assert seen() == pattern(7), "wrong bytes"


@scenario
def copy_waits_for_every_consumer_stream():
    feed, streams = Feed(0, SIZE, slots=1), [stand_in.new_stream(0), 0]
    kernels = [stall(stream) for stream in streams]
    batch = filled(feed, 1).send()
    seen = [read(batch, stream) for stream in streams]
    batch.release()
    slot = filled(feed, 2)  # the host side is free while the kernels still run
    sabotage("cuStreamWaitEvent", skip=1)
    batch = slot.send()
    for kernel in kernels:
        settle()
        finish(kernel)
    assert [result() for result in seen] == [pattern(1)] * 2, "wrong bytes"
    assert read(batch)() == pattern(2)


@scenario
def worker_waits_for_the_copy():
    feed = Feed(0, SIZE, slots=1)
    stand_in.hold_copies(True)
    with filled(feed, 1).send() as batch:
        seen = read(batch)
    sabotage("cuEventQuery")
    try:
        slot = filled(feed, 2, timeout=0.02)
    except TimeoutError:
        slot = None
    stand_in.hold_copies(False)
    assert seen() == pattern(1), "wrong bytes"
    assert slot is None and feed.acquire(20)


@scenario
def a_discarded_slot_remembers_its_readers():
    feed = Feed(0, SIZE, slots=1)
    kernel = stall(0)
    with filled(feed, 1).send() as batch:
        seen = read(batch)
    feed.acquire(20).discard()
    filled(feed, 2).submit()
    settle()
    finish(kernel)
    assert seen() == pattern(1)


@scenario
def copies_overlap_a_kernel_on_the_default_stream():
    feed = Feed(0, SIZE, slots=3)
    with filled(feed, 0).send() as batch:
        read(batch)
        kernel = stall(0)
    batches = [filled(feed, number).send() for number in (1, 2)]
    settle()
    assert count("copies") == 3
    finish(kernel)
    assert [read(batch)() for batch in batches] == [pattern(1), pattern(2)]


@scenario
def many_workers_and_a_slow_consumer():
    feed, stream = Feed(0, SIZE, slots=3), stand_in.new_stream(0)
    allocations = count("allocations")

    def produce(worker):
        for number in range(worker, 200, 4):
            filled(feed, number, SIZE - number).submit(SIZE - number, info=number)

    workers = [in_thread(produce, worker) for worker in range(4)]
    seen = {}
    for _ in range(200):
        with feed.next(20) as batch:
            seen[batch.info] = read(batch, stream)
    assert [worker() for worker in workers] == [None] * 4
    assert all(seen[number]() == pattern(number, SIZE - number) for number in range(200))
    assert count("allocations") == allocations and count("events") <= 2 * feed.slots
    assert (listing().produced, listing().consumed) == (200, 200)


@scenario
def the_per_thread_stream_is_released_from_any_thread():
    feed = Feed(0, SIZE)
    batch = filled(feed, 1).send()
    assert launch_read(0, batch.address(2), SIZE)() == pattern(1)
    assert in_thread(batch.release)() is None
