"""Order, ends, cancellation and counts."""

import gc
import signal
import weakref

import stand_in
import unhang
from stand_in import count
from unhang.cuda import Feed

from .tools import SIZE, filled, in_thread, listing, pattern, raises, read, scenario, until


@scenario
def batches_come_in_order_and_then_the_end():
    feed = Feed("cuda:0", SIZE, slots=5, name="images")
    for size in (SIZE, 0, 1):
        filled(feed, 9, size).submit(size, info=[size])
    late, sent = filled(feed, 4), filled(feed, 5)
    feed.close()
    entry = listing()
    assert (entry.name, entry.state, entry.capacity, entry.queued) == ("images", "closed", 5, 3)
    assert entry.pinned_bytes == count("pinned_bytes") >= 5 * SIZE
    assert entry.device_bytes == count("device_bytes") >= 5 * SIZE
    raises(unhang.Closed, "closed", feed.acquire)
    raises(unhang.Closed, "closed", late.submit)
    assert read(sent.send())() == pattern(5)
    got = [(batch.info, read(batch)()) for batch in feed]
    assert got == [([size], pattern(9, size)) for size in (SIZE, 0, 1)]
    assert feed.wait(20) and not stand_in.allocated() and not unhang.census()


@scenario
def a_failure_comes_after_the_batches_before_it():
    feed, error = Feed(0, SIZE), KeyError("shard 7")
    error.__context__ = context = OSError("what the producer was handling")
    filled(feed, 1).submit()
    feed.fail(error)
    feed.fail(OSError("a later one"))
    assert read(feed.next())() == pattern(1)
    feed.cancel()
    assert in_thread(feed.next)() is error and in_thread(feed.acquire)() is error
    assert error.__context__ is context

    feed = Feed(0, SIZE)
    feed.fail(StopIteration())
    raises(RuntimeError, "StopIteration", list, feed)


@scenario
def a_cycle_through_the_failure_is_collected():
    feed = Feed(0, SIZE)
    filled(feed, 1).submit()
    feed.fail(ValueError(feed))
    alive = weakref.ref(feed)
    del feed
    gc.collect()
    assert alive() is None


@scenario
def cancel_wakes_every_kind_of_wait():
    for cancel in (Feed.cancel, lambda _: unhang.cancel_all()):
        feed = Feed(0, SIZE, slots=1)
        stand_in.hold_copies(True)
        filled(feed, 1).send().release()
        raises(TimeoutError, "", feed.next, 0)
        queries = count("queries")
        waits = [in_thread(feed.acquire), in_thread(feed.acquire), in_thread(feed.next)]
        until(lambda queries=queries: count("queries") > queries and listing().consumer_wait > 0)
        cancel(feed)
        assert all(isinstance(wait(), unhang.Cancelled) for wait in waits)
        assert not feed.wait(0.02), "freed while its copy was running"
        stand_in.hold_copies(False)
        assert feed.wait(20)


@scenario
def ctrl_c_interrupts_a_wait():
    feed = Feed(0, SIZE)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    raises(KeyboardInterrupt, "", lambda: (signal.setitimer(signal.ITIMER_REAL, 0.05), feed.next()))


@scenario
def held_counts_what_the_consumer_keeps():
    feed = Feed(0, SIZE, slots=2)
    in_flight = filled(feed, 1).send()
    filled(feed, 2).submit()
    assert feed.held == 0
    taken = feed.next()
    capsule = in_flight.view("int32", 2).__dlpack__()
    in_flight.release()
    assert feed.held == 2
    raises(TimeoutError, "", feed.acquire, 0)
    del capsule
    assert feed.held == 1
    filled(feed, 3).submit()
    assert read(taken)() == pattern(2)


@scenario
def holding_every_slot_is_explained():
    feed = Feed(0, SIZE, slots=1, name="greedy")
    filled(feed, 1).submit()
    with feed.next():
        raises(TimeoutError, "", feed.next, 5.3)
