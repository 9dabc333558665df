"""`DataLoader(device="cuda")` on a real GPU."""

import pytest

torch = pytest.importorskip("torch")
import loader_on_device as checks  # noqa: E402
from loader_support import nothing_is_left  # noqa: E402, F401

from unhang.torch import DataLoader  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU and its driver"),
]


@pytest.mark.parametrize("check", checks.CHECKS)
def test_promise(check):
    check("cuda")


@pytest.mark.parametrize("own_stream", [False, True])
def test_every_byte_while_the_trainers_stream_lags(own_stream):
    dataset = checks.images(4096)
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for images, labels in DataLoader(dataset, 64, num_workers=4, device="cuda"):
            torch.cuda._sleep(10_000_000)
            sums.append([images + 0, labels + 0])
    torch.cuda.synchronize()
    checks.assert_same(sums, list(torch.utils.data.DataLoader(dataset, 64)), "cuda")


def test_pytorch_allocates_nothing_once_warm():
    loader = DataLoader(checks.images(1024), 64, num_workers=2, device="cuda")
    allocations = []
    for _ in range(3):
        for _ in loader:
            pass
        allocations.append(torch.cuda.memory_stats()["num_device_alloc"])
    assert allocations[1] == allocations[2]


def test_pin_memory_pins_and_worker_seeds_stay_off_the_gpu():
    torch.cuda.init()
    before = torch.cuda.get_rng_state()
    options = {"pin_memory": True, "worker_init_fn": torch.manual_seed}
    batches = list(DataLoader(checks.images(8), 4, num_workers=2, **options))
    assert [tensor.is_pinned() for batch in batches for tensor in batch] == [True] * 4
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_device_that_does_not_exist_is_named():
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_DEVICE"):
        list(DataLoader(checks.images(8), 4, num_workers=1, device="cuda:99"))
