"""Plays one scenario, which must end with nothing allocated."""

import gc
import sys

import stand_in

from . import SCENARIOS

SCENARIOS[sys.argv[1]]()
gc.collect()
stand_in.assert_clean()
