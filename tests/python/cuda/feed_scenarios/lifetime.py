"""Memory outlives all that uses it, and the feed disturbs nobody else."""

import ctypes
import os

import stand_in
import unhang
from stand_in import count, finish, stall
from unhang.cuda import Feed

from .tools import SIZE, filled, listing, pattern, raises, read, scenario, until


@scenario
def ending_never_waits_for_a_kernel():
    stream, other = stand_in.new_stream(0), stand_in.new_stream(0)
    ours, unrelated = stall(stream), stall(other)
    with Feed(0, SIZE) as feed, filled(feed, 1).send() as batch:
        seen = read(batch, stream)
    assert not feed.wait(0.02) and count("blocked_frees") == 0
    del feed
    finish(ours)
    assert seen() == pattern(1)
    until(lambda: count("blocked_frees"))
    assert listing().pinned_bytes > 0
    finish(unrelated)
    stand_in.assert_clean()
    assert count("frees_on_main_thread") == 0


@scenario
def batches_and_views_outlive_their_feed():
    with Feed(0, SIZE) as feed:
        slot = filled(feed, 1)
        host = memoryview(slot)
        batch = slot.send()
    assert read(batch)() == pattern(1)
    batch.release()
    assert not feed.wait(0.02) and host[:SIZE] == pattern(1)
    host.release()
    assert feed.wait(20)


@scenario
def the_callers_context_is_left_alone():
    driver, context = stand_in.driver(), ctypes.c_void_p()
    assert unhang.cuda.is_available() and unhang.cuda.device_count() == 2
    assert not stand_in.allocated()
    feed = Feed(" CUDA:1 ", SIZE)
    assert (count("context_0"), count("context_1"), stand_in.current_device()) == (0, 1, -1)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    with filled(feed, 1).send() as batch:
        assert batch.__dlpack_device__() == (2, 1)
        raises(ValueError, "CUDA_ERROR_INVALID_HANDLE", batch.address, stand_in.new_stream(0))
        assert read(batch, stand_in.new_stream(1))() == pattern(1)
    assert (stand_in.current_device(), count("capture_mode")) == (0, 0)
    driver.cuDevicePrimaryCtxRelease_v2(0)


@scenario
def a_graph_capture_is_not_disturbed():
    capturing = stand_in.new_stream(0)
    stand_in.capture(capturing, True)
    with Feed(0, SIZE) as feed, filled(feed, 1).send() as batch:
        raises(ValueError, "capturing a graph", batch.address, capturing)
        stand_in.make_blocking(capturing)
        raises(ValueError, "capturing a graph", batch.address, 0)
        assert read(batch, stand_in.new_stream(0))() == pattern(1)
    assert feed.wait(20)


@scenario
def a_batch_dropped_inside_a_capture_outlives_its_kernels():
    feed, stream = Feed(0, SIZE), stand_in.new_stream(0)
    with filled(feed, 1).send() as batch:
        batch.address(stream)
        kernel, seen = stall(stream), read(batch, stream)
        stand_in.capture(stream, True)
    raises(unhang.Error, "capturing a graph", feed.acquire)
    until(lambda: count("blocked_frees"))
    finish(kernel)
    assert seen() == pattern(1)


@scenario
def a_forked_child_touches_nothing():
    feed = Feed(0, SIZE)
    slot, batch = filled(feed, 1), filled(feed, 2).send()
    capsule = batch.__dlpack__()
    if (child := os.fork()) == 0:
        raises(unhang.Forked, "fork", memoryview, slot)
        for call in (feed.acquire, feed.next, feed.close, slot.send, batch.address):
            raises(unhang.Forked, "fork", call)
        raises(unhang.Unavailable, "forked", Feed, 0, SIZE)
        assert not unhang.census() and not unhang.cuda.is_available()
        del feed, slot, batch, capsule, call
        ctypes.CDLL(None).exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert read(slot.send())() == pattern(1)
