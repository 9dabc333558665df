"""A small language model under DDP that survives preemption, and goes on as if nothing happened.

    torchrun --nproc-per-node 2 train.py --checkpoint run/last.pt

Send SIGTERM or SIGUSR1 to any one rank: all stop at the same step and save. The same command then
resumes, and ends with the same weights as a run that was never stopped: bit for bit on two CPU
ranks, where the order in which gradients are added cannot matter.
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, DistributedSampler

import unhang
import unhang.torch

CONTEXT, WIDTH, BYTES = 32, 48, 256


class Windows(Dataset):
    """Stretches of a text, each shifted by a random amount that a resumed run repeats."""

    def __init__(self, text):
        self.tokens = torch.tensor(list(text))

    def __len__(self):
        return len(self.tokens) // CONTEXT - 1

    def __getitem__(self, index):
        shift = torch.randint(CONTEXT, (), generator=unhang.torch.sample_generator()).item()
        window = self.tokens[index * CONTEXT + shift :][: CONTEXT + 1]
        return window[:-1], window[1:]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(BYTES, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        return self.head(self.block(self.tokens(tokens) + self.places, mask, is_causal=True))


class Trainer:
    def __init__(self, text, device):
        self.device = device
        self.generators = torch.cuda if device.type == "cuda" else torch  # for dropout
        torch.manual_seed(dist.get_rank())
        self.model = DistributedDataParallel(Model().to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        dataset = Windows(text)
        self.sampler = DistributedSampler(dataset)
        self.loader = unhang.torch.DataLoader(
            dataset, batch_size=8, sampler=self.sampler, num_workers=2, device=device
        )
        self.step = 0

    def learn(self, inputs, targets):
        loss = nn.functional.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1
        return loss.item()

    def save(self, path):
        mine = {"loader": self.loader.state_dict(), "random": self.generators.get_rng_state()}
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, mine)
        if dist.get_rank() == 0:
            # From here on this rank needs no other, so a failure elsewhere waits for the file.
            with unhang.protect():
                state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(f"{path}.partial", "wb") as file:
                    torch.save({**state, "step": self.step, "ranks": ranks}, file)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)

    def load(self, path):
        state = torch.load(path, map_location="cpu", weights_only=True)
        if len(state["ranks"]) != dist.get_world_size():
            raise ValueError(f"{path} was saved by {len(state['ranks'])} ranks: start as many")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]
        mine = state["ranks"][dist.get_rank()]
        self.loader.load_state_dict(mine["loader"])
        self.generators.set_rng_state(mine["random"])

    def fingerprint(self):
        weights = torch.cat([each.detach().flatten() for each in self.model.parameters()])
        return hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()[:16]


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def rehearse(options, step):
    """The faults that the demo asks for, on the last rank."""
    if dist.get_rank() == dist.get_world_size() - 1:
        if step == options.preempt_at:
            signal.raise_signal(signal.SIGTERM)
        if step == options.fail_at:
            raise MemoryError("out of memory, as asked for by --fail-at")


def train(trainer, options):
    """Gives False if the job was told to stop first."""
    steps = options.epochs * len(trainer.loader)
    with unhang.progress(total=steps, initial=trainer.step, desc="training") as bar:
        for epoch in range(trainer.loader.epoch, options.epochs):
            trainer.sampler.set_epoch(epoch)
            for inputs, targets in trainer.loader:
                bar.set_postfix_str(f"loss {trainer.learn(inputs, targets):.3f}")
                bar.update()
                rehearse(options, trainer.step)
                if not unhang.step():
                    return False
                if trainer.step % options.save_every == 0:
                    trainer.save(options.checkpoint)
    return True


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, required=True, help="resumed from, if it exists")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="default: this file")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--preempt-at", type=int, metavar="STEP", help="a rank gets SIGTERM there")
    parser.add_argument("--fail-at", type=int, metavar="STEP", help="a rank raises there")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error(f"--save-every must be 1 or more, not {options.save_every}")
    if not options.text.is_file() or options.text.stat().st_size < 2 * CONTEXT:
        parser.error(f"--text must be a file of {2 * CONTEXT} bytes or more: {options.text}")
    if "MASTER_ADDR" not in os.environ:
        parser.error("start this with torchrun, as in `torchrun --nproc-per-node 2 train.py ...`")
    return options


def main():
    options = parse_options()
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(unhang.rank().local_rank)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    with unhang.torch.guard(stop_signals=[signal.SIGTERM, signal.SIGUSR1]):
        trainer = Trainer(options.text.read_bytes(), device)
        if options.checkpoint.exists():
            trainer.load(options.checkpoint)
            say(f"resumed at step {trainer.step}")
        finished = train(trainer, options)
        trainer.save(options.checkpoint)
        if finished:
            say(f"finished at step {trainer.step} with weights {trainer.fingerprint()}")
        else:
            say(f"stopped at step {trainer.step}; run the same command to resume")
        say(f"waited for data {trainer.loader.stats().waiting:.0%} of the time")


if __name__ == "__main__":
    main()
