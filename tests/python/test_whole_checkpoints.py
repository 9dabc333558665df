"""A checkpoint of several files is one section. A stand-in for Transformers writes it here."""

import pytest

from python_job import FOLLOWED, UNHANG_RUN, Job, run_alone

PACKAGE = {
    "__init__": "",
    "modeling_utils": "",
    "trainer_callback": "",
    "trainer_utils": """
import os
def get_last_checkpoint(folder):
    names = sorted(os.listdir(folder), key=lambda name: int(name.split("-")[1]))
    return os.path.join(folder, names[-1]) if names else None
""",
    "trainer": """
from transformers.trainer_utils import get_last_checkpoint
class Trainer:
    model = None
    def _save_checkpoint(self, write): write()
    def store_flos(self, wait): wait()
    def save_model(self): pass
    def train(self, trial): pass
""",
}

TWO_RANKS = """
    import types, unhang
    from transformers.trainer import Trainer
    trainer = Trainer()
    trainer.accelerator = types.SimpleNamespace(num_processes=2, distributed_type=os.environ["AS"])
    unhang.current_guard().wait_for_ranks(60)
    def dawdle():
        mark("saving")
        while "meanwhile" not in open("0.err").read():
            time.sleep(0.005)
        time.sleep(0.7)
    def stick():
        mark("saving")
        wait_for("never")
    if RANK == 1:
        wait_for("saving")
        raise ValueError("meanwhile")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "transformers").mkdir()
    for name, text in PACKAGE.items():
        (tmp_path / f"transformers/{name}.py").write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "write", "is_whole"),
    [
        ("MULTI_GPU", "trainer.store_flos(int), trainer.save_model(), dawdle()", True),
        ("MULTI_GPU", "trainer.store_flos(stick)", False),
        ("FSDP", "stick()", False),
    ],
    ids=["between two files", "waiting for ranks", "sharded"],
)
def test_it_holds_the_exit_unless_it_needs_the_failed_rank(folder, kind, write, is_whole):
    source = f"trainer._save_checkpoint(lambda: ({write}, mark('whole'))); wait_for('never')"
    # A section that held in vain would outlast the test.
    env = {"AS": kind, "UNHANG_RENDEZVOUS": folder / "cards", "UNHANG_GRACE": 0.05}
    with Job(folder, TWO_RANKS, source) as job:
        ended = job.start_ranks(2, *UNHANG_RUN, **env).wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert (folder / "whole").exists() == is_whole


def test_a_resume_passes_over_only_what_the_trainer_never_finished(folder):
    states = {"torn": {9: "{}", 10: "{}", 11: '{"cut', 12: None}, "own": {1: None, 2: None}}
    for run, checkpoints in {**states, "empty": {}}.items():
        (folder / run).mkdir()
        for step, state in checkpoints.items():
            (folder / f"{run}/checkpoint-{step}").mkdir()
            if state:
                (folder / f"{run}/checkpoint-{step}/trainer_state.json").write_text(state)
    source = """
        from transformers.trainer import get_last_checkpoint
        print(*map(get_last_checkpoint, ["torn", "own", "empty"]))
    """
    ended = run_alone(folder, source, command=UNHANG_RUN)
    assert ended[:2] == (0, "torn/checkpoint-10 own/checkpoint-2 None\n")
    assert ended.err.count("unhang:") == ended.err.count("checkpoint-12 was never finished") == 1
