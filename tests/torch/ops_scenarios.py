"""Run by test_torch_extensions.py, in one process, with the path of the example extension."""

import ctypes
import os
import signal
import sys
import threading
import time

import pytest
import torch

import unhang
import unhang.torch

ops = unhang.torch.load_ops()
torch.ops.load_library(sys.argv[1])


def drain(consumer):
    return [[tensor.tolist() for tensor in batch] for batch in iter(lambda: ops.get(consumer), [])]


def wait_until(condition):
    end = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < end, unhang.census()
        time.sleep(0.002)


def the_queue_ends_fails_and_times_out():
    assert unhang.torch.load_ops() is torch.ops.unhang
    producer, consumer = ops.queue(1, "batches")
    assert [entry.name for entry in unhang.census()] == ["batches"]
    with pytest.raises(RuntimeError, match="timed out: no batch"):
        ops.get(consumer, 0.01)
    tensor = torch.ones(2)
    assert ops.put(producer, [tensor, torch.tensor(7)])
    with pytest.raises(RuntimeError, match="timed out: the queue is still full"):
        ops.put(producer, [tensor], 0)
    ops.fail(producer, "shard 7 is corrupt")
    assert ops.get(consumer)[0].data_ptr() == tensor.data_ptr()
    with pytest.raises(RuntimeError, match="shard 7"):
        ops.get(consumer)

    producer, consumer = ops.queue()
    ops.put(producer, [tensor])
    del producer
    assert drain(consumer) == [[[1, 1]]]


def a_dropped_consumer_frees_the_producer_and_the_items():
    producer, consumer = ops.queue(1)
    tensor, results = torch.ones(2), []
    ops.put(producer, [tensor])
    blocked = threading.Thread(target=lambda: results.append(ops.put(producer, [tensor])))
    blocked.start()
    del consumer
    blocked.join()
    assert results == [False] and tensor._use_count() == 1


def the_prefetcher_gathers_and_counts():
    rows, order = torch.arange(10).view(5, 2), torch.tensor([4, 0, 3, 1, 2])
    batches = ops.prefetch([rows, torch.arange(5)], order, 2, depth=1)
    order.zero_()
    assert ops.get(batches)[0].tolist() == [[8, 9], [0, 1]]
    assert ops.consumed(batches) == 1
    assert drain(batches) == [[[[6, 7], [2, 3]], [3, 1]], [[[4, 5]], [2]]]

    batches = ops.prefetch([torch.zeros(1000)], torch.arange(1000), 1)
    unhang.cancel_all()
    with pytest.raises(RuntimeError, match="cancelled"):
        drain(batches)
    abandoned = ops.prefetch([torch.zeros(1000)], torch.arange(1000), 1)
    ops.get(abandoned)


def bad_input_is_refused():
    producer, consumer = ops.queue()
    rows, order = torch.zeros(3), torch.arange(3)
    for message, call in {
        "capacity is -1": lambda: ops.queue(-1),
        "not a handle": lambda: ops.get(consumer.clone()),
        "is a producer": lambda: ops.get(producer),
        "is a consumer": lambda: ops.close(consumer),
        "batch is empty": lambda: ops.put(producer, []),
        "timeout is nan": lambda: ops.get(consumer, float("nan")),
        "batch_size is 0": lambda: ops.prefetch([rows], order, 0),
        "tensors is empty": lambda: ops.prefetch([], order, 1),
        "same number of rows": lambda: ops.prefetch([rows, torch.zeros(4)], order, 1),
        "1-D int64": lambda: ops.prefetch([rows], rows, 1),
        r"order\[2\] is 3": lambda: ops.prefetch([rows], order + 1, 1),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def ctrl_c_ends_a_wait():
    def interrupt():
        wait_until(lambda: unhang.census()[0].consumer_wait > 0)
        os.kill(os.getpid(), signal.SIGINT)

    _producer, consumer = ops.queue()
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        ops.get(consumer)


def cpp_threads_run_while_python_holds_the_gil():
    hold_the_gil = ctypes.PyDLL(None).usleep
    sys.setswitchinterval(1000)
    producer, consumer = ops.queue(100_000, "results")
    torch.ops.squares.start(producer, 20_000)
    produced = lambda: next(each.produced for each in unhang.census() if each.name == "results")
    for _ in range(2000):
        if produced() == 20_000:
            break
        hold_the_gil(10_000)
    assert produced() == 20_000
    sys.setswitchinterval(0.005)
    assert ops.get(consumer)[0].tolist() == [0] * 4
    torch.ops.squares.stop()


def an_extensions_error_reaches_python():
    producer, consumer = ops.queue()
    torch.ops.squares.start(producer, -1)
    with pytest.raises(RuntimeError, match="count is -1"):
        ops.get(consumer)
    torch.ops.squares.stop()


for scenario in (
    the_queue_ends_fails_and_times_out,
    a_dropped_consumer_frees_the_producer_and_the_items,
    the_prefetcher_gathers_and_counts,
    bad_input_is_refused,
    ctrl_c_ends_a_wait,
    cpp_threads_run_while_python_holds_the_gil,
    an_extensions_error_reaches_python,
):
    scenario()
    wait_until(lambda: not unhang.census())

with open("/proc/self/maps") as maps:
    assert len({line.split()[-1] for line in maps if "libunhang.so" in line}) == 1

# Both are still blocked at exit, which must keep its status.
producer, consumer = ops.queue(1)
torch.ops.squares.start(producer, 100)
batches = ops.prefetch([torch.zeros(1000)], torch.arange(1000), 1)
sys.exit(7)
