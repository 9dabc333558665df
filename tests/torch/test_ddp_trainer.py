"""The example trainer, through the demo that a user runs."""

import re
import sys

import pytest

from support import ROOT, run_ok


@pytest.mark.timeout(400)
def test_a_run_that_is_preempted_and_crashes_reaches_the_same_weights():
    output = run_ok([sys.executable, ROOT / "scripts/demo_torch.py"], timeout=380).stdout
    undisturbed, resumed = re.findall(r"finished at step (\d+) with weights (\w+)", output)
    assert undisturbed == resumed
    assert 6 <= int(re.search(r"stopped at step (\d+)", output)[1]) < 20
    assert "resumed at step 20\n" in output
    assert re.search(r"rank 0 stops: rank 1 on .* failed.*out of memory", output)
