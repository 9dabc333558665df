"""A stock loader's workers, when a stop signal goes to their rank's whole process group."""

import signal

import pytest
from torch_job import IMPORTS, PATIENT, torchrun

from python_job import Job
from support import has_ended, wait_until


def test_sigterm_to_torchrun_ends_in_a_save_on_every_rank(tmp_path):
    source = """
        import unhang.torch
        dist.init_process_group("gloo")
        with unhang.torch.guard(stop_signals=["SIGTERM"]) as guard:
            options = {"num_workers": 2, "multiprocessing_context": "fork"}
            batches = iter(torch.utils.data.DataLoader(range(10**6), **options))
            while guard.step():
                dist.all_reduce(next(batches))
                mark(f"training{RANK}")
            for _ in range(20):  # More than was read ahead, so the workers must be alive.
                last = next(batches)
            mark(f"saved{RANK}", last.item())
    """
    with Job(tmp_path, IMPORTS, source) as job:
        job.start(*torchrun(2), **PATIENT).wait_for("training0", "training1")
        job.processes[0].send_signal(signal.SIGTERM)
        job.wait()
        assert job.read("saved0") == job.read("saved1")


@pytest.mark.every_torch
def test_workers_ignore_the_group_obey_their_rank_and_end_with_it(tmp_path):
    source = """
        import multiprocessing, subprocess, unhang
        STOPS = ["TERM", "USR1", "INT"]

        def signal_the_group():
            kills = "; ".join(f"kill -s {name} -- -{os.getpid()}" for name in STOPS)
            subprocess.run(["bash", "-ec", kills], start_new_session=True, check=True)

        class Pids(torch.utils.data.Dataset):
            def __len__(self):
                return 100
            def __getitem__(self, index):
                while index == 13:  # The loader's own watchdog cannot end this one.
                    mark(f"stuck{os.getpid()}")
                    time.sleep(600)
                return os.getpid()

        if __name__ == "__main__":
            os.setsid()
            guard, kept, stuck = unhang.guard(stop_signals=STOPS), [], []
            for method in ("fork", "spawn", "forkserver"):
                options = {"num_workers": 2, "multiprocessing_context": method}
                batches = iter(torch.utils.data.DataLoader(Pids(), None, **options))
                kept.append(batches)
                signal_the_group()  # while they start
                first, second = next(batches), next(batches)
                signal_the_group()
                assert [next(batches) for _ in range(10)] == [first, second] * 5
                wait_for(f"stuck{second}")
                (worker,) = [it for it in multiprocessing.active_children() if it.pid == first]
                worker.terminate()
                worker.join()
                stuck.append(second)
            print(*stuck, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    with Job(tmp_path, IMPORTS, source) as job:
        (ended,) = job.start().wait(110)
        stuck = [int(pid) for pid in ended.out.split()]
        assert (ended.status, len(stuck)) == (-signal.SIGKILL, 3)
        assert "died unexpectedly" not in ended.err
        wait_until(lambda: all(map(has_ended, stuck)), "the workers to end with their rank")
