"""The table of what unhang changes, against the installed frameworks."""

import pytest
from framework_job import launch

from python_job import UNHANG_RUN


@pytest.mark.timeout(500)
def test_every_row_fits_and_the_releases_are_those_that_the_table_states(tmp_path):
    source = """
        import importlib, importlib.util
        from unhang._patches import apply, table
        for patch in table.rows():
            if patch.package not in ("python", "torch") and importlib.util.find_spec(patch.package):
                version = importlib.import_module(patch.package).__version__
                assert ".".join(version.split(".")[:2]) in table.TESTED[patch.package].split()
                if apply.is_expected(patch):
                    importlib.import_module(patch.module)
                    assert apply.problem_with(patch) is None, patch
                    print(patch.target)
    """
    env = {"DS_ACCELERATOR": "cpu", "MPI4PY_RC_INITIALIZE": 0, "HOME": tmp_path}
    ended = launch(tmp_path, [source], UNHANG_RUN, **env)
    assert (ended.status, "unhang:" in ended.err) == (0, False)
    assert "Trainer._save_checkpoint" in ended.out
