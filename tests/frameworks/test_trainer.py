"""Hugging Face's Trainer and Accelerate, by their own launchers."""

import json
import re

import pytest
from framework_job import (
    CAUSE,
    LINEAR,
    check_all,
    check_failing,
    check_healthy,
    launch,
    needs,
    plain_weights,
    results,
    tool,
)
from torch_job import torchrun

from python_job import free_port

pytestmark = [needs("transformers", "accelerate"), pytest.mark.timeout(900)]

TRAINER = """
    import torch, torch.distributed as dist, transformers
    from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments
    class Trainer(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            if RANK == 0 and self.state.global_step == 2:
                dawdle()
            super()._save_optimizer_and_scheduler(folder)
    class AtStep(TrainerCallback):
        def __init__(self, action):
            self.action = action
        def on_save(self, arguments, state, control, **_):
            self.action(state.global_step + 1)
    def trainer(*callbacks, **options):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        options = {"output_dir": "out", "max_steps": 6, "save_steps": 2, **options}
        arguments = TrainingArguments(
            per_device_train_batch_size=2, use_cpu=True, ddp_backend="gloo", report_to=[],
            disable_tqdm=True, learning_rate=0.01, **options,
        )
        data = [{"input_ids": it, "labels": it} for it in torch.randint(16, (64, 8))]
        model = GPT2LMHeadModel(config)
        return Trainer(model, arguments, None, data, data[:4], callbacks=[*callbacks])
    between_two_files = AtStep(lambda step: fault(RANK, step, after=["saving"]))
"""

UNCHANGED = """
    run = trainer(between_two_files)
    run.train(resume_from_checkpoint=os.path.exists("out/checkpoint-2"))
    record(RANK, run.model.parameters())
    dist.barrier()
"""


def guarded_torchrun():
    return torchrun(2, "-m", "unhang", "run")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return plain_weights(tmp_path_factory.mktemp("trainer"), [TRAINER, UNCHANGED], torchrun(2))


# row: `torchrun -m unhang run train.py`
def test_an_unchanged_trainer_gives_the_same_weights(tmp_path, weights):
    check_healthy(tmp_path, weights, [TRAINER, UNCHANGED], guarded_torchrun())


def test_a_failure_between_two_files_leaves_a_checkpoint_that_resumes(tmp_path, weights):
    ended = check_failing(tmp_path, [TRAINER, UNCHANGED], guarded_torchrun())
    assert ended.err.partition("ChildFailedError")[0].count("in fault\n") == 1
    assert launch(tmp_path, [TRAINER, UNCHANGED], torchrun(2)).status == 0
    assert results(tmp_path) == [[False, each] for each in weights]


def test_a_checkpoint_that_waits_for_the_failed_rank_holds_nothing_and_is_not_resumed(tmp_path):
    # With a best checkpoint to keep, the Trainer has a barrier after the weights.
    source = """
        from transformers.trainer_utils import get_last_checkpoint
        options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        run = trainer(**options)
        if FAILS:
            dawdle, save_model = lambda: None, run.save_model
            def save_or_fail(*arguments, **options):
                fault(RANK, run.state.global_step - 1, after=["out/checkpoint-4/training_args.bin"])
                save_model(*arguments, **options)
            run.save_model = save_or_fail
        else:
            mark(f"last{RANK}", get_last_checkpoint("out"))
        run.train(resume_from_checkpoint=not FAILS)
        dist.barrier()
    """
    # A section that held would outlast the test.
    check_failing(tmp_path, [TRAINER, source], guarded_torchrun(), UNHANG_PROTECT="1h")
    assert not (tmp_path / "out/checkpoint-4/trainer_state.json").exists()
    ended = launch(tmp_path, [TRAINER, source], guarded_torchrun())
    assert ended.status == 0
    assert "checkpoint-4 was never finished" in ended.err
    assert (tmp_path / "last1").read_text() == "out/checkpoint-2"


def test_the_callback_stops_all_ranks_at_one_step_and_the_resume_is_exact(tmp_path, weights):
    source = """
        import pickle, unhang
        from unhang.transformers import GuardCallback
        callback = GuardCallback(stop_signals=["SIGTERM"])
        class Record(TrainerCallback):
            def on_train_end(self, *_, model, **__):
                record(RANK, model.parameters())
        trainer(callback, Record(), output_dir="whole").train()
        assert not callback.stopped and unhang.current_guard() is None

        class Preempt(TrainerCallback):
            def on_step_begin(self, arguments, state, control, **_):
                if RANK == 1 and state.global_step == 2:
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.05)  # The run lasts until the ranks have agreed.
        options = {"max_steps": 5000, "lr_scheduler_type": "constant", "save_strategy": "epoch"}
        run = trainer(Preempt(), callback, **options)
        run.train()
        dist.barrier()
        stop = run.state.global_step
        assert callback.stopped and pickle.loads(pickle.dumps(callback)).stopped
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert os.path.exists(f"out/checkpoint-{stop}/trainer_state.json")
        mark(f"stop{RANK}", stop)

        options["max_steps"] = stop + 3
        resumed = trainer(callback, **options)
        resumed.train(resume_from_checkpoint=True)
        assert not callback.stopped and "eval_loss" in resumed.evaluate()
        straight = trainer(output_dir="straight", **options)
        straight.train()
        assert all(map(torch.equal, resumed.model.parameters(), straight.model.parameters()))

        def prune(trial):
            dist.barrier()
            raise LookupError("pruned")
        resumed._hp_search_setup = prune
        try:
            resumed.train(trial=object())
        except LookupError:
            assert unhang._native.guard_failed_status() is None
        dist.barrier()
    """
    assert launch(tmp_path, [TRAINER, source], torchrun(2)).status == 0
    assert results(tmp_path) == [[True, each] for each in weights]
    stops = {json.loads((tmp_path / f"stop{rank}").read_text()) for rank in range(2)}
    assert len(stops) == 1
    assert 3 <= stops.pop() < 5000


# row: `Trainer(callbacks=[unhang.transformers.GuardCallback(...)])`
def test_the_callback_names_the_step_of_a_failure_and_finishes_the_checkpoint(tmp_path):
    source = """
        from unhang.transformers import GuardCallback
        try:
            trainer(GuardCallback(), between_two_files).train()
        finally:
            dist.destroy_process_group()
    """
    ended = check_failing(tmp_path, [TRAINER, source], torchrun(2))
    assert re.search(CAUSE.replace("failed", "failed at step 2"), ended.err)
    assert (tmp_path / "out/checkpoint-2/trainer_state.json").exists()


ACCELERATE = """
    import torch, accelerate
    accelerator = accelerate.Accelerator(cpu=True)
    model, batches = linear()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    class Last:
        def state_dict(self):
            if RANK == 0:
                dawdle()
            return {}
        def load_state_dict(self, state):
            pass
    accelerator.register_for_checkpointing(Last())
    if first := 3 * os.path.exists("state"):
        accelerator.load_state("state")
    for step in range(first, 6):
        fault(RANK, step, after=["saving"])
        optimizer.zero_grad()
        accelerator.backward(model(batches[step, RANK]).square().sum())
        optimizer.step()
        if step == 2:
            accelerator.save_state("state")
    record(RANK, model.parameters())
    accelerator.wait_for_everyone()
"""


# row: `accelerate launch -m unhang run train.py`
def test_accelerate_launch_and_a_failure_inside_save_state(tmp_path):
    def command(*more):
        # --multi_gpu picks the launcher that starts several ranks. The script asks for the CPU.
        ranks = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
        return [*tool("accelerate"), "launch", *ranks, f"--main_process_port={free_port()}", *more]

    parts = [LINEAR, ACCELERATE]
    weights = check_all(tmp_path, parts, command, lambda: command("-m", "unhang", "run"))
    assert launch(tmp_path / "failing", parts, torchrun(2)).status == 0
    assert results(tmp_path / "failing") == [[False, each] for each in weights]
