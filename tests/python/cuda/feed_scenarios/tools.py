"""What the scenarios share."""

import threading

import unhang
from stand_in import launch_read
from support import wait_until

SIZE = 5000
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def raises(kind, text, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"{function} did not raise {kind}")


def pattern(number, size=SIZE):
    return (number.to_bytes(4, "little") * (size // 4 + 1))[:size]


def filled(feed, number, size=SIZE, timeout=20):
    slot = feed.acquire(timeout)
    memoryview(slot)[:size] = pattern(number, size)
    return slot


def read(batch, stream=0):
    return launch_read(stream, batch.address(stream), batch.nbytes)


def listing():
    (entry,) = [entry for entry in unhang.census() if entry.kind == "feed"]
    return entry


def in_thread(function, *arguments):
    """Starts a call, and gives a function that waits for its result or its exception."""
    outcome = []

    def run():
        try:
            outcome.append(function(*arguments))
        except Exception as error:
            outcome.append(error.with_traceback(None))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return lambda: thread.join(20) or outcome.pop()


def until(condition):
    wait_until(condition, condition.__qualname__, 20)
