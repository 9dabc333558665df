"""Reads what the extension's thread makes: `python use.py build/libsquares.so`."""

import sys

import torch

import unhang
import unhang.torch

ops = unhang.torch.load_ops()
torch.ops.load_library(sys.argv[1])

producer, consumer = ops.queue(capacity=2, name="results")
torch.ops.squares.start(producer, 5)
print("alive:", sorted({entry.name for entry in unhang.census()}))
while batch := ops.get(consumer):
    print(batch[0].tolist())
torch.ops.squares.stop()
