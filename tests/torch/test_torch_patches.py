"""What unhang changes in the installed PyTorch, and that it all works as it did."""

import pytest
from torch_job import IMPORTS, by_hand

from python_job import FOLLOWED, UNHANG_RUN, Job, run_alone


@pytest.mark.every_torch
def test_the_table_fits_and_compiled_code_can_call_what_is_wrapped(tmp_path):
    source = """
        import importlib, importlib.util, re, warnings
        from unhang._patches import apply, table
        for patch in table.rows():
            if patch.package != "python" and importlib.util.find_spec(patch.package):
                version = importlib.import_module(patch.package).__version__
                tested = re.split("[, ]", table.TESTED[patch.package])
                assert ".".join(version.split(".")[:2]) in tested
                if apply.is_expected(patch):
                    importlib.import_module(patch.module)
                    assert apply.problem_with(patch) is None, patch

        import unhang
        @torch.compile(backend="eager")
        def step(tensor):
            torch.save(tensor + 1, "saved.pt")
            return tensor * 2
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            step(torch.ones(1))
        print(torch.load("saved.pt").item(), [w for w in caught if "unhang" in str(w.message)])
    """
    ended = run_alone(tmp_path, IMPORTS, source, command=UNHANG_RUN)
    # DeepSpeed logs to stdout as it is imported.
    assert (ended.status, ended.out.splitlines()[-1]) == (0, "2.0 []")
    assert "unhang" not in ended.out + ended.err


@pytest.mark.every_torch
def test_an_async_saves_error_is_printed_once_unless_it_is_read(tmp_path):
    source = """
        import concurrent.futures, errno
        from torch.distributed.checkpoint import FileSystemWriter, async_save
        class Full(FileSystemWriter):
            def write_data(self, *arguments):
                raise OSError(errno.ENOSPC, f"no room for {self.path.name}")
        def save(name):
            future = async_save({"weights": torch.ones(3)}, storage_writer=Full(name))
            concurrent.futures.wait([future])
            return future
        try:
            save("read").result()
        except BaseException:
            pass
        assert save("asked").exception() is not None
        save("dropped")
        kept = save("kept")
        last = save("last")
        print(open("0.err").read().count("] no room"))
    """
    ended = run_alone(tmp_path, IMPORTS, source, command=UNHANG_RUN)
    assert ended[:2] == (0, "2\n")
    names = ("read", "asked", "dropped", "kept", "last")
    assert [ended.err.count(f"] no room for {name}") for name in names] == [0, 0, 1, 1, 1]


def test_a_save_without_collectives_is_finished_and_its_barrier_holds_nothing(tmp_path):
    source = """
        from torch.distributed.checkpoint import FileSystemWriter, save
        class Slow(FileSystemWriter):
            def write_data(self, *arguments):
                mark("writing")
                while "meanwhile" not in open("0.err").read():
                    time.sleep(0.005)
                time.sleep(1)
                return super().write_data(*arguments)
        dist.init_process_group("gloo")
        if RANK == 0:
            save({"weights": torch.ones(3)}, storage_writer=Slow("saved"), use_collectives=False)
        wait_for("writing")
        raise ValueError("meanwhile")
    """
    with Job(tmp_path, IMPORTS, source) as job:
        ended = job.start_ranks(2, *UNHANG_RUN, **by_hand(UNHANG_GRACE=0.05)).wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert list(tmp_path.glob("saved/*.metadata"))
