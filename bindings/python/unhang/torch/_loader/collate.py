"""Collation on the CPU, and the short cut for a `TensorDataset`: one gather for each tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from .worker import Worker

_GATHERED = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_GATHERED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.numel() > 0
    )


@dataclasses.dataclass
class Rows:
    """Stands for the samples of a `TensorDataset`, which need never be made one by one."""

    tensors: tuple[torch.Tensor, ...]
    index: torch.Tensor


def rows_of(worker: Worker, indices: Any) -> Rows | None:
    """None unless a gather gives just what the dataset and its collation would, errors included."""
    dataset = worker.dataset
    if worker.collate is not default_collate or type(indices) is not list or not dataset.tensors:
        return None
    if set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    last = max(indices)
    for tensor in dataset.tensors:
        usable = is_plain(tensor) and tensor.dtype in _GATHERED and tensor.is_contiguous()
        if not usable or last >= tensor.size(0):
            return None
    return Rows(dataset.tensors, torch.tensor(indices))


def collate_on_host(collate: Callable[[Any], Any], samples: Any) -> Any:
    if type(samples) is Rows:
        return [tensor.index_select(0, samples.index) for tensor in samples.tensors]
    return collate(samples)
