"""Gives the tests' processes the usual signals."""

import signal

# `nohup` and a shell's `&` ignore these, and every process that a test starts would inherit that.
# A handler is not inherited, so this process alone goes on ignoring them.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
