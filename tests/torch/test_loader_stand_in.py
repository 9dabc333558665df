"""The loader's packing, order and slots, on the real feed over the stand-in CUDA driver."""

import pytest

import stand_in
from support import ROOT, run_python

JOB = """
    import gc, sys
    sys.path.insert(0, sys.argv[1])
    import pytest, stand_in, torch, unhang
    import loader_on_device as checks
    from unhang.torch import DataLoader
    from unhang.torch._loader import device

    # This PyTorch cannot use the stand-in, so the "device" memory reaches it as CPU memory.
    device.resolve = lambda _: torch.device("cuda", 0)
    device.on_device = lambda batch, _: stand_in.from_dlpack(batch)
    device.move = lambda tensor, _: tensor

    for check in checks.CHECKS:
        check("cpu")
        gc.collect()
        stand_in.assert_clean()
        print(check.__name__)

    loader = DataLoader(list(checks.images(64)), 4, num_workers=2, device="cuda")
    list(loader)
    warm = stand_in.count("allocations")
    stack, stacked_into = torch.stack, []
    torch.stack = lambda rows, out: stacked_into.append(out.data_ptr()) or stack(rows, out=out)
    list(loader), list(loader)
    assert stand_in.count("allocations") == warm > 0
    assert len(stacked_into) == 2 * 2 * 16 and len(set(stacked_into)) <= 2 * 7
    loader.close()
    stand_in.assert_clean()

    stand_in.inject("cuMemHostAlloc", stand_in.OUT_OF_MEMORY, 0)
    with pytest.raises(unhang.Error, match="CUDA_ERROR_OUT_OF_MEMORY"):
        list(DataLoader(checks.images(4), 4, num_workers=1, device="cuda"))
    gc.collect()
    stand_in.assert_clean()
    print("done")
"""


@pytest.mark.every_torch
def test_batches_reach_the_device_whole_and_in_order(tmp_path):
    result = run_python(JOB, ROOT / "tests/torch", env=stand_in.build(tmp_path), timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("done\n")
