"""One random multi-rank job, faulty or healthy. Each asserts what the guard promises."""

import re
import signal
import time

from ranks import OK, all_do, statuses, tell, without

FAULTS = {
    "error": ["fail injected", "exit 1"],
    "exit": ["exit 3"],
    "_exit": ["_exit 0"],
    "SIGKILL": [f"raise {signal.SIGKILL:d}"],
    "SIGSEGV": [f"raise {signal.SIGSEGV:d}"],
}


def start(cluster, random, **env):
    size = random.randint(2, 9)
    env |= {"UNHANG_FAN_OUT": random.choice([2, 3, 32])}
    return [cluster.start(rank, size, **env) for rank in range(size)]


def blamed(rank):
    """The rank that this one's last report names."""
    found = re.findall(
        r"unhang: (?:rank \d+ stops[^:]*: )?rank (\d+) on \S+ (?:failed|was lost)", rank.errors
    )
    return int(found[-1]) if found else None


def assert_one_cause(ranks, victims):
    survivors = without(ranks, *victims)
    ends = statuses(survivors)
    statuses(ranks)
    assert set(ends) <= {75}, f"the survivors ended with {ends}"
    causes = {blamed(rank) for rank in survivors}
    assert len(causes) <= 1 and causes <= set(victims), (
        f"ranks {victims} failed, and {causes} were blamed"
    )
    assert not any({"clean", "abort"} <= set(rank.hooks) for rank in ranks), "both hooks ran"


def fault_in_training(cluster, random):
    ranks = start(cluster, random, UNHANG_GRACE=random.choice([0, 0.05]), UNHANG_JOIN=30)
    victims = random.sample(range(len(ranks)), random.choice([1, 1, 1, 2]))
    assert set(all_do(ranks, "enter")) == {OK}
    for number, rank in enumerate(ranks):
        if number in victims:
            rank.send(f"train {random.randint(0, 20)} 500", *random.choice(list(FAULTS.values())))
        else:
            section = ["protect", f"sleep {random.randint(0, 50_000)}", "unprotect"] * (
                random.random() < 0.2
            )
            rank.send(*section, random.choice(["block", "train -1 1000"]))
    assert_one_cause(ranks, victims)


def fault_in_teardown(cluster, random):
    """Every clean waits for the others, as MPI_Finalize does."""
    ranks = start(cluster, random, UNHANG_GRACE=0, UNHANG_JOIN=30, HOOK_clean="hang")
    victim = random.randrange(len(ranks))
    assert set(all_do(ranks, "enter")) == {OK}
    for rank in ranks:
        rank.send(f"train {random.randint(0, 10)} 500", "finish")
    time.sleep(random.uniform(0, 0.02))
    ranks[victim].signal(random.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM]))
    assert_one_cause(ranks, [victim])


def fault_in_start_up(cluster, random):
    """A rank that had not joined is never lost, so the others may end well, but blame no other."""
    ranks = start(cluster, random, UNHANG_GRACE=0, UNHANG_JOIN=0.3, UNHANG_NOTICE=0.3)
    victim = random.randrange(len(ranks))
    tell(ranks, "enter", "lifeline 0")
    tell(without(ranks, victim), "train 20 20000", "finish", "exit 0")
    time.sleep(random.uniform(0, 0.03))
    ranks[victim].signal(signal.SIGKILL)
    statuses(ranks)
    if ("lifeline", OK) in ranks[victim].heard and all("clean" not in rank.hooks for rank in ranks):
        assert_one_cause(ranks, [victim])
    for rank in without(ranks, victim):
        assert (rank.process.returncode, blamed(rank)) in [(0, None), (75, victim)]


def faulty_job(cluster, random):
    random.choices([fault_in_training, fault_in_teardown, fault_in_start_up], [3, 1, 1])[0](
        cluster, random
    )


def healthy_job(cluster, random):
    """With limits that would end it at the slightest doubt."""
    ranks = start(
        cluster, random, UNHANG_GRACE=0, UNHANG_DEADLINE=0, UNHANG_JOIN=random.choice([0, 0.05, 3])
    )
    for rank in ranks:
        work = [
            f"train {random.randint(0, 30)} {random.choice([0, 500, 3000])}",
            "protect",
            "unprotect",
            "fork",
            "label eval",
        ]
        work = random.sample(work, random.randint(1, len(work)))
        end = random.choice([["finish", "free"], ["free"], []])
        rank.send(
            "descriptors",
            f"sleep {random.randint(0, 30_000)}",
            "enter",
            *work,
            *end,
            *["descriptors"] * bool(end),
            "exit 0",
        )
    for _ in range(random.randint(0, 3)):
        paused = random.choice(ranks)
        time.sleep(random.uniform(0, 0.03))
        paused.signal(signal.SIGSTOP)
        time.sleep(random.choices([0.01, 0.1, 1.3], [10, 10, 1])[0])
        paused.signal(signal.SIGCONT)
    for rank in ranks:
        assert (rank.wait(), rank.errors) == (0, ""), "a healthy job was harmed"
        assert len({count for word, count in rank.heard if word == "descriptors"}) == 1, (
            "a descriptor leaked"
        )
    assert list(cluster.rendezvous.glob("*")) == [], "a card was left behind"
