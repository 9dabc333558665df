"""Deals the rest of an epoch to another number of ranks: each unseen sample once.

Ranks take their batches in step, so one rank's count says what all have seen. Every rank gets the
same number of batches, or one would wait in a collective for ever.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from .messages import warn
from .randomness import read_state
from .state import Resplit, Saved
from .worker import fingerprint

_IN_A_SHARD, _UNSHARDED = "sampler.batch_sampler.", "sampler."


def is_sharded(batch_sampler: Any) -> bool:
    """Accelerate's way: every rank draws the same batches, and keeps its own."""
    return type(batch_sampler).__name__ == "BatchSamplerShard"


@dataclasses.dataclass
class Split:
    """How a loader takes its rank's share of one order."""

    sampler: Any
    ranks: int
    rank: int
    batch_size: int | None
    drop_last: bool

    def __len__(self) -> int:
        is_distributed = isinstance(self.sampler, DistributedSampler)
        return len(self.sampler.dataset if is_distributed else self.sampler)

    def whole_order(self) -> list[Any]:
        if not isinstance(self.sampler, DistributedSampler):
            return list(self.sampler)
        alone = copy.copy(self.sampler)
        alone.num_replicas, alone.rank, alone.num_samples, alone.total_size = 1, 0, *[len(self)] * 2
        return list(alone)

    def steps(self, count: int, ranks: int, size: int) -> int:
        """How many batches each rank makes of `count` samples."""
        fewest, most = count // ranks, -(-count // ranks)
        if self.drop_last:
            return fewest // size
        steps = -(-most // size)
        return min(steps, fewest) if getattr(self.sampler, "drop_last", False) else steps

    def _cuts(self, count: int, ranks: int, size: int, rank: int, step: int) -> int:
        """How many of its samples a rank has had before a step. It keeps one for each later."""
        steps, own = self.steps(count, ranks, size), len(range(rank, count, ranks))
        return min(step * size, max(own - (steps - step), min(step, own)))

    def unseen(self, order: Sequence[Any], parts: list[list[int]]) -> Sequence[Any]:
        (ranks, size, consumed), *later = parts
        rest = order[ranks * size * consumed :]
        for ranks, size, consumed in later:
            seen = [self._cuts(len(rest), ranks, size, rank, consumed) for rank in range(ranks)]
            rest = [it for at, it in enumerate(rest) if at // ranks >= seen[at % ranks]]
        return rest

    def batches_left(self, resplit: Resplit) -> int:
        count = len(self.unseen(range(len(self)), resplit.parts))
        return self.steps(count, self.ranks, self.batch_size or 1)

    def deal(self, resplit: Resplit, strict: bool) -> Iterator[Any]:
        """This rank's batches. The sampler's generators must be as at the epoch's start."""
        order = self.whole_order()
        if strict and resplit.fingerprint not in (None, *self._fingerprints(order, resplit)):
            raise ValueError(
                "cannot resume on another number of ranks: the sampler does not repeat the order "
                "that it gave before the save. Use a DistributedSampler with the same seed. To go "
                "on in a new order, call load_state_dict(state, strict=False)"
            )
        rest = self.unseen(order, resplit.parts)
        shape = (len(rest), self.ranks, self.batch_size or 1)
        steps, own = self.steps(*shape), rest[self.rank :: self.ranks]
        if (short := steps * self.ranks - len(rest)) > 0:
            warn(
                f"the {len(rest)} samples that are left of this epoch cannot give {self.ranks} "
                f"ranks the same number of batches, so {short} of them come twice, as "
                "DistributedSampler's padding does. With its drop_last=True none would"
            )
        cuts = [self._cuts(*shape, self.rank, step) for step in range(steps + 1)]
        batches = (
            own[cuts[step] : cuts[step + 1]] or [rest[self.rank % len(rest)]]
            for step in range(steps)
        )
        return batches if self.batch_size else (batch[0] for batch in batches)

    def _fingerprints(self, order: list[Any], resplit: Resplit) -> Iterator[int]:
        """What the saving rank would have had, in each way that it may have taken its share."""
        (ranks, size, _), rank, last = resplit.parts[0], resplit.rank, resplit.drawn - 1
        count = len(order)
        for total in (
            count,
            count // ranks * ranks,
            *(count + -count % n for n in (ranks, ranks * size)),
        ):
            every_nth = range(rank, total, ranks)
            for places in (
                [every_nth[step * size :][:size] for step in (0, last)],
                [range(total)[(step * ranks + rank) * size :][:size] for step in (0, last)],
            ):
                ends = [[order[at % count] for at in batch] for batch in places]
                yield fingerprint(ends if self.batch_size else [at for end in ends for at in end])


def split_of(loader: Any) -> Split | None:
    """None if the loader has a batch sampler whose batches cannot be made anew."""
    batches, ranks, rank = loader.batch_sampler, 1, 0
    sampler, size, drop_last = loader.sampler, None, False
    if batches is not None:
        parts = 1
        if is_sharded(batches):
            ranks, rank = batches.num_processes, batches.process_index
            parts, batches = ranks if batches.split_batches else 1, batches.batch_sampler
        if type(batches) is not BatchSampler:
            return None
        sampler, size, drop_last = batches.sampler, batches.batch_size // parts, batches.drop_last
    if isinstance(sampler, DistributedSampler):
        if ranks > 1:
            return None
        ranks, rank = sampler.num_replicas, sampler.rank
    return Split(sampler, ranks, rank, size, drop_last)


def carry_generator_over(saved: Saved, loader: Any, split: Split) -> None:
    """Accelerate shards the sampler, and gives it a generator, only with two or more processes."""
    position, is_shard = saved.position, is_sharded(loader.batch_sampler)
    for start in filter(None, (saved.now, position.start if position else None)):
        own = {key.replace(_IN_A_SHARD, _UNSHARDED, 1): it for key, it in start.own.items()}
        key = f"{_UNSHARDED}sampler.generator"
        if type(split.sampler) is RandomSampler:
            if key in own and split.sampler.generator is None:
                split.sampler.generator = torch.Generator()
            elif position and position.shuffle_seed is not None and split.sampler.generator:
                own.setdefault(
                    key, read_state(torch.Generator().manual_seed(position.shuffle_seed))
                )
        if is_shard:
            own = {key.replace(_UNSHARDED, _IN_A_SHARD, 1): it for key, it in own.items()}
        start.own = own
