"""`unhang.torch.DataLoader`, a concept a file. Start at loader.py.

It gives the stock loader's batches in the stock loader's order, or says that it cannot, and leaves
no worker behind. The two kinds of worker are threads/ and processes/; what they have in common is
here. It may import torch, the package's helpers, `_flow`, `cuda` and the table of patches, but
never the guard.
"""
