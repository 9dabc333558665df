"""`unhang.torch.DataLoader`, a concept a file. Start at loader.py.

It gives the stock loader's batches in the stock loader's order, and leaves no thread behind. It may
import torch, the package's helpers, `_flow`, `cuda` and the table of patches, but never the guard.
"""
