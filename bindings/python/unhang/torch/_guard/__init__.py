"""The guard for torch.distributed. It keeps no group alive, and makes no collective.

It may import `unhang._guard` and `unhang._patches`.
"""
