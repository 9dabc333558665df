"""`jax.distributed` under `unhang run`, with its coordinator on loopback."""

import re
import sys

import pytest
from framework_job import CAUSE, HELPERS, environment, needs, results

from python_job import UNHANG_RUN, Job, free_port

pytestmark = [needs("jax"), pytest.mark.timeout(600)]

JAX = """
    import jax, numpy
    from jax.experimental.multihost_utils import process_allgather
    rank = int(os.environ["PROCESS"])
    def start(port):
        address = f"127.0.0.1:{os.environ[port]}"
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    def train():
        weights, inputs = numpy.ones(4, "float32"), numpy.arange(4.0) + rank
        gradient = jax.jit(jax.grad(lambda weights: (weights @ inputs) ** 2))
        for step in range(6):
            fault(rank, step)
            weights -= 0.01 * process_allgather(numpy.array(gradient(weights))).mean(0)
        record(rank, [weights])
    start("PORT")
"""
FINALLY = """
    try:
        train()
    finally:
        jax.distributed.shutdown()
"""


def two_ranks(folder, ending, command, **env):
    folder.mkdir(exist_ok=True)
    env = environment(folder, JAX_PLATFORMS="cpu", PORT=free_port(), **env)
    with Job(folder, HELPERS, JAX, ending) as job:
        for rank in range(2):
            job.start(*command, PROCESS=rank, **env)
        return job.wait(280)


def test_a_healthy_job_gives_the_same_weights(tmp_path):
    for name, command in [("plain", [sys.executable]), ("guarded", UNHANG_RUN)]:
        ended = two_ranks(tmp_path / name, "train()", command)
        assert [(rank.status, "unhang" in rank.err) for rank in ended] == [(0, False)] * 2
    assert results(tmp_path / "guarded") == [[True, it] for _, it in results(tmp_path / "plain")]


# row: `unhang run train.py`, for each process
@pytest.mark.parametrize(
    ("ending", "command", "env"),
    [
        ("train()", UNHANG_RUN, {}),
        (FINALLY, UNHANG_RUN, {}),
        (FINALLY, [sys.executable], {"UNHANG_AUTO": 1}),
    ],
    ids=["at exit", "finally", "variable"],
)
def test_an_exception_on_one_rank_ends_all_with_its_cause(tmp_path, ending, command, env):
    # A rank that waited in the shutdown's barrier would outlast the test.
    ended = two_ranks(tmp_path, ending, command, FAILS=1, UNHANG_DEADLINE=600, **env)
    assert ended[0].status != 0
    assert ended[1].status != 0
    assert re.search(f"rank 0 stops: {CAUSE}", ended[0].err)
    assert ended[1].err.count("in fault\n") == 1


def test_a_script_that_recovers_shuts_down_and_starts_again(tmp_path):
    source = """
        try:
            raise OSError("it recovers")
        except OSError:
            if rank == 0:
                wait_for("went on")
            jax.distributed.shutdown()
        mark("went on")
        start("SECOND_PORT")
        train()
    """
    ended = two_ranks(tmp_path, source, UNHANG_RUN, SECOND_PORT=free_port())
    assert [(rank.status, "unhang" in rank.err) for rank in ended] == [(0, False)] * 2
