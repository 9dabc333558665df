"""The feed on a real GPU. Every byte is checked, while the consumer's stream lags behind."""

import gc
import importlib.util
import threading

import pytest

import unhang
from support import run_python, wait_until
from unhang.cuda import Feed

pytestmark = pytest.mark.gpu

SIZE = 8 << 20
MILLISECOND = 2_000_000  # in GPU cycles, roughly


@pytest.fixture(autouse=True)
def torch():
    if not unhang.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and its driver")
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that was built for this driver")
    # Loading a kernel may wait for the device, so it must not happen in mid-test.
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield torch
    gc.collect()
    wait_until(lambda: not unhang.census(), "an empty census")


@pytest.fixture
def noise(torch):
    """Batch `n` is the window of this that starts at `n`, so no two batches are alike."""
    return torch.randint(0, 256, (SIZE + 1024,), dtype=torch.uint8)


def fill(torch, feed, data):
    slot = feed.acquire(60)
    torch.from_dlpack(slot.view("uint8", len(data))).copy_(data)
    return slot


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("delay", [0, 10 * MILLISECOND])
def test_every_byte(torch, noise, own_stream, delay):
    def window(number):
        return noise[number : SIZE - number * 1000]

    def produce(numbers):
        try:
            for number in numbers:
                fill(torch, feed, window(number)).submit(len(window(number)), info=number)
        except Exception as error:
            feed.fail(error)

    seen = {}
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    with Feed(0, SIZE, slots=3) as feed, torch.cuda.stream(stream):
        workers = [threading.Thread(target=produce, args=[range(i, 60, 3)]) for i in range(3)]
        for worker in workers:
            worker.start()
        kept = torch.empty(60, SIZE, dtype=torch.uint8, device="cuda")
        for row in kept:
            with feed.next(60) as batch:
                tensor = torch.from_dlpack(batch)
                torch.cuda._sleep(delay)
                seen[batch.info] = row[: batch.nbytes].copy_(tensor)
                del tensor
        for worker in workers:
            worker.join()
    torch.cuda.synchronize()
    assert [n for n in range(60) if not torch.equal(seen[n].cpu(), window(n))] == []


def test_a_second_stream_is_waited_for(torch, noise):
    side, copy = torch.cuda.Stream(), torch.empty(SIZE, dtype=torch.uint8, device="cuda")
    with Feed(0, SIZE, slots=1) as feed:
        with fill(torch, feed, noise[:SIZE]).send() as batch:
            tensor = torch.from_dlpack(batch)
            assert batch.address(side) == tensor.data_ptr()
            with torch.cuda.stream(side):
                torch.cuda._sleep(200 * MILLISECOND)
                copy.copy_(tensor)
            del tensor
        fill(torch, feed, noise[1 : SIZE + 1]).submit()
    assert feed.wait(60)
    assert torch.equal(copy.cpu(), noise[:SIZE])


def test_typed_tensors_outlive_the_feed(torch):
    fields = [torch.randn(5, 7).bfloat16(), torch.arange(9), torch.rand(3) > 0.5, torch.empty(0, 2)]
    layouts = [(field.dtype, field.shape, 256 * index) for index, field in enumerate(fields)]
    with Feed("cuda:0", 4096) as feed, feed.acquire() as slot:
        for field, layout in zip(fields, layouts, strict=True):
            torch.from_dlpack(slot.view(*layout)).copy_(field)
        with slot.send() as batch:
            tensors = [torch.from_dlpack(batch.view(*layout)) for layout in layouts]
    assert not feed.wait(0.1)
    assert {tensor.device for tensor in tensors} == {torch.device("cuda", 0)}
    assert all(map(torch.equal, [tensor.cpu() for tensor in tensors], fields))
    del tensors
    assert feed.wait(60)


def test_ending_does_not_wait_for_a_kernel(torch):
    feed = Feed(0, SIZE)
    tensor = torch.from_dlpack(feed.acquire().send())
    torch.cuda._sleep(2000 * MILLISECOND)
    del tensor
    feed.cancel()
    assert not feed.wait(0.1)
    torch.cuda._sleep(1)
    assert not torch.cuda.current_stream().query(), "the trainer was kept until its kernel ended"
    assert feed.wait(60)


def test_refusals_carry_the_drivers_name():
    with pytest.raises(ValueError, match="CUDA_ERROR_INVALID_DEVICE"):
        Feed(unhang.cuda.device_count(), SIZE)
    with pytest.raises(unhang.Exhausted, match="CUDA_ERROR_OUT_OF_MEMORY"):
        Feed(0, 1 << 40)


def test_a_sticky_error_ends_the_feed():
    result = run_python("""
        import contextlib, torch, unhang.cuda
        feed = unhang.cuda.Feed(0, 100)
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
            torch.cuda.synchronize()
        try:
            feed.acquire().send()
        except unhang.Error as error:
            print(error)
        print(feed.wait(30), unhang.census())
    """)
    assert "CUDA_ERROR_" in result.stdout and "True []" in result.stdout, result.stderr


def test_exit_with_a_live_tensor_is_quiet():
    result = run_python("""
        import torch, unhang.cuda
        feed = unhang.cuda.Feed(0, 100)
        tensor = torch.from_dlpack(feed.acquire().send())
    """)
    assert result.returncode == 0 and "unhang" not in result.stderr, result.stderr
