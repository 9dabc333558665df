"""Imported first by the fork server of a loader's workers, to live through a stop signal too."""

import os
import signal

from unhang import _native
from unhang._guard.workers import SERVER_VARIABLE

if signals := int(os.environ.pop(SERVER_VARIABLE, 0)):
    if signals >> (signal.SIGINT - 1) & 1:
        # The server gives each child this handler again, in place of the library's.
        signal.signal(signal.SIGINT, lambda *_: None)
    _native.child_ignore_signals(os.getppid(), signals)
