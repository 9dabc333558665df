"""What the feed must do, played against the stand-in driver, each in a process of its own."""

from . import dlpack, errors, lifetime, ordering, ring
from .tools import SCENARIOS

__all__ = ["SCENARIOS", "dlpack", "errors", "lifetime", "ordering", "ring"]
