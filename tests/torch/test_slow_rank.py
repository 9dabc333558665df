"""`unhang.status(seconds=...)` on an unchanged DDP script under torchrun."""

import sys

from torch_job import IMPORTS, PATIENT, torchrun

import unhang
from asking import Asker, line_of
from python_job import Job

TRAINER = """
    import time
    dist.init_process_group("gloo")
    def is_told(word, rank):
        return RANK == rank and os.path.exists(word)
    class Shards(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                if is_told("loader", 0):
                    time.sleep(0.06)  # the read
                yield torch.ones(4)
    def augment():
        time.sleep(0.06)  # the extra work
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for batch in torch.utils.data.DataLoader(Shards()):
        time.sleep(0.03)
        if is_told("work", 1):
            augment()
        model(batch).sum().backward()
"""


def test_slow_work_is_told_from_a_slow_loader(tmp_path):
    with Job(tmp_path, IMPORTS, TRAINER) as job:
        launcher = job.start(*torchrun(2, "-m", "unhang", "run"), **PATIENT).processes[0].pid
        is_healthy = lambda it: (it["finding"]["kind"], it["world_size"]) == ("healthy", 2)
        Asker(sys.executable, "-m", "unhang").until(launcher, is_healthy, patience=100)
        for word, rank, does, mark in [
            ("work", 1, "works", "# the extra work"),
            ("loader", 0, "waits for data", "# the read"),
        ]:
            (tmp_path / word).touch()
            print(answer := unhang.status(launcher, seconds=4))
            (tmp_path / word).unlink()
            finding, line = answer["finding"], line_of(job.script, mark)
            assert (finding["kind"], finding["ranks"]) == ("slow", [rank])
            assert f"it {does} longer than its peers at train.py:{line} in" in finding["summary"]
