"""Bad input and the driver's errors are named, and leave nothing allocated."""

import stand_in
import unhang
from unhang.cuda import Feed

from .tools import SIZE, filled, in_thread, listing, pattern, raises, read, scenario


@scenario
def bad_arguments_are_named():
    raises(ValueError, "CUDA_ERROR_INVALID_DEVICE while opening device 2", Feed, 2, SIZE)
    raises(ValueError, "CUDA_ERROR_INVALID_DEVICE", Feed, -1, SIZE)
    for device in ("cuda", "cpu", None, 1.5, True, 2**40):
        raises(ValueError, f"device is {device!r}", Feed, device, SIZE)
    for size in (0, -1, 2**70):
        raises(ValueError, "slot_bytes must be", Feed, 0, size)
    raises(ValueError, f"slot_bytes is {2**62}", Feed, 0, 2**62)
    for slots in (0, -1):
        raises(ValueError, f"slots must be 1 or more, not {slots}", Feed, 0, SIZE, slots=slots)
    raises(ValueError, "slots is 5000", Feed, 0, SIZE, slots=5000)
    raises(unhang.Exhausted, "CUDA_ERROR_OUT_OF_MEMORY", Feed, 0, 2**50)

    feed = Feed(0, SIZE)
    slot = filled(feed, 1)
    raises(ValueError, f"{SIZE + 1} bytes does not fit a slot of {SIZE}", slot.submit, SIZE + 1)
    raises(ValueError, "nbytes must be 0 or more, not -1", slot.send, -1)
    raises(ValueError, "timeout", feed.acquire, -1)
    batch = slot.send(100)
    raises(ValueError, "sent or discarded", slot.send)
    raises(ValueError, "sent or discarded", memoryview, slot)
    raises(ValueError, "needs 104 bytes", batch.view, "float32", (5, 5), 4)
    raises(ValueError, "offset is 2", batch.view, "float32", 1, 2)
    raises(ValueError, "shape is (-1, -1)", batch.view, "float32", (-1, -1))
    raises(ValueError, "too large", batch.view("uint8", (0, 2**40, 2**40)).__dlpack__)
    raises(ValueError, "dtype is 'float'", batch.view, "float", 1)
    raises(ValueError, "stream is 7", batch.address, 7)
    raises(BufferError, "never copied", batch.__dlpack__, copy=True)
    raises(BufferError, "never copied", batch.__dlpack__, dl_device=(1, 0))
    assert read(batch)() == pattern(1, 100)
    batch.release()
    raises(ValueError, "released", batch.address)


@scenario
def a_refusal_at_any_step_leaves_nothing():
    steps = ["cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2", "cuStreamCreate", "cuEventCreate"]
    for step in [*steps, "cuMemAlloc_v2", "cuMemHostAlloc"]:
        stand_in.inject(step, stand_in.OUT_OF_MEMORY, 2 * (step == "cuEventCreate"))
        raises(unhang.Exhausted, "CUDA_ERROR_OUT_OF_MEMORY", Feed, 0, SIZE)
        stand_in.assert_clean()
    stand_in.inject("cuMemAlloc_v2", 12345, 0)
    raises(unhang.Error, "CUDA error 12345", Feed, 0, SIZE)


@scenario
def an_error_at_any_step_ends_the_feed():
    def round_trip(feed):
        for _ in range(3):
            filled(feed, 1).submit()
            feed.next().address()

    steps = {"cuEventQuery": 1, "cuMemcpyHtoDAsync_v2": 1, "cuEventCreate": 1}
    steps |= {"cuEventRecord": 3, "cuStreamWaitEvent": 2, "cuStreamIsCapturing": 2}
    for step, calls in steps.items():
        for skip in range(calls):
            feed = Feed(0, SIZE, slots=1)
            stand_in.inject(step, stand_in.ILLEGAL_ADDRESS, skip)
            raises(unhang.Error, "CUDA_ERROR_ILLEGAL_ADDRESS", round_trip, feed)
            raises(unhang.Error, "CUDA_ERROR_ILLEGAL_ADDRESS", feed.next)
            assert feed.wait(20) and not stand_in.allocated()


@scenario
def a_sticky_error_reaches_everyone():
    feed = Feed(0, SIZE, slots=2)
    stand_in.hold_copies(True)
    batch = filled(feed, 1).send()
    filled(feed, 2).send().release()
    waits = [in_thread(feed.acquire), in_thread(feed.next)]
    stand_in.break_context(stand_in.ILLEGAL_ADDRESS)
    assert all("CUDA_ERROR_ILLEGAL_ADDRESS" in str(wait()) for wait in waits)
    assert listing().state == "failed"
    raises(unhang.Error, "CUDA_ERROR_ILLEGAL_ADDRESS", batch.address)
    raises(unhang.Error, "CUDA_ERROR_ILLEGAL_ADDRESS", Feed, 0, SIZE)


@scenario
def only_a_failure_that_nobody_got_is_printed():
    for name in ("read", "unread"):
        with Feed(0, SIZE, name=name) as feed:
            feed.fail(OSError("disk full"))
            if name == "read":
                raises(OSError, "disk full", feed.next)
