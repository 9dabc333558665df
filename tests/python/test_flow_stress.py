"""No order of calls, from any threads, crashes the interpreter or leaves anything behind."""

import pytest
from flow_support import run_script

PROGRAM = """
import faulthandler, gc, itertools, os, queue, random, sys, threading, time, unhang
faulthandler.dump_traceback_later(25, exit=True)
sys.setswitchinterval(1e-5)
gc.set_threshold(20, 2, 2)
seed, rounds = map(int, sys.argv[1:])
choose = random.Random(seed).choice
slots, pool = [None] * 3, unhang.Pool(2)
alive = set()
EXPECTED = (unhang.Error, TimeoutError, StopIteration, KeyError, queue.Empty, queue.Full)

class Item:
    def __init__(self):
        alive.add(id(self))
        self.owner = choose(slots)
    def __del__(self):
        alive.remove(id(self))
        if self.owner is not None and choose(range(20)) == 0: self.owner.cancel()

def source():
    for _ in range(choose([0, 3, 1000])):
        if choose(range(10)) == 0: act()
        yield Item()
    if choose([True, False]): raise KeyError(Item())

def make():
    return choose([
        lambda: unhang.Queue(2),
        lambda: unhang.prefetch(source(), 2),
        lambda: pool.map(lambda item: Item(), source(), buffersize=2, ordered=choose([0, 1])),
        lambda: pool.map(lambda _: act() or Item(), range(9)),
    ])()

def act():
    place = choose(range(len(slots)))
    it = slots[place]
    try:
        if it is None or choose(range(8)) == 0:
            slots[place] = make()
        elif isinstance(it, unhang.Queue):
            choose([it.get_nowait, it.close, it.cancel, lambda: it.fail(KeyError(Item())),
                    *[lambda: it.put(Item(), timeout=0.001)] * 4])()
        else:
            choose([it.stats, it.cancel, lambda: it.close(0), *[lambda: it.get(0.001)] * 5])()
    except EXPECTED:
        pass

threads = [threading.Thread(target=lambda: [act() for _ in range(rounds)]) for _ in range(3)]
for thread in threads: thread.start()
for thread in threads: thread.join()
make = lambda: None
pool.shutdown()
while unhang.census() or alive:
    slots[:] = [None] * 3
    gc.collect()
    time.sleep(0.001)
"""


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_from_threads_workers_and_finalisers(seed):
    printed = run_script(PROGRAM, seed, 300, env={"PYTHONMALLOC": "debug"}).stderr.splitlines()
    assert [line for line in printed if "nobody collected the error: KeyError" not in line] == []
