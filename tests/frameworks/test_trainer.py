"""Hugging Face's Trainer under `unhang run`."""

from torch_job import IMPORTS, by_hand

from python_job import FOLLOWED, UNHANG_RUN, Job


def test_a_hugging_face_trainer(tmp_path):
    source = """
        from transformers import GPT2Config, GPT2LMHeadModel
        from transformers import Trainer, TrainerCallback, TrainingArguments
        class Fault(TrainerCallback):
            def on_step_begin(self, arguments, state, control, **_):
                if RANK == 1 and state.global_step == 3:
                    raise FloatingPointError("the loss is NaN")
        tokens = torch.arange(8)
        config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        arguments = TrainingArguments(
            "out", max_steps=6, save_steps=2, per_device_train_batch_size=2, use_cpu=True,
            ddp_backend="gloo", report_to=[], disable_tqdm=True,
        )
        data = [{"input_ids": tokens, "labels": tokens}] * 64
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Fault()]).train()
    """
    with Job(tmp_path, IMPORTS, source) as job:
        env = by_hand(HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "home", LOCAL_WORLD_SIZE=2)
        for rank in range(2):
            job.start(*UNHANG_RUN, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, **env)
        ended = job.wait(110)
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert all("FloatingPointError: the loss is NaN" in rank.err for rank in ended)
    assert [rank.err.count("Traceback") for rank in ended] == [0, 1]
    assert (tmp_path / "out/checkpoint-2/model.safetensors").exists()
