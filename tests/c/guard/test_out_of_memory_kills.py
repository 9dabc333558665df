"""The kernel's kill for lack of memory is named with its figures, and only where a count shows it.

The first tests use a real cgroup. The others use files that are laid out like the kernel's, in a
mount namespace of each rank's own, and a SIGKILL from the test.
"""

import os
import socket
from pathlib import Path
from signal import SIGKILL

import pytest

from ranks import assert_all_follow, enter, statuses, without
from support import run, wait_until

MIB = 1 << 20
LOST = f"rank 1 on {socket.gethostname()} was lost: "
KILLED = "was killed by the kernel for lack of memory: "


@pytest.fixture
def real_cgroup(mortals):
    """A new one below this process's own, with a limit of 64 MiB."""
    listing = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in listing)
    is_v1 = "memory" in paths
    own = f"/sys/fs/cgroup/memory{paths['memory']}" if is_v1 else f"/sys/fs/cgroup{paths.get('')}"
    folder = Path(own, f"unhang-test-{os.getpid()}")
    limit, swap = ("memory.limit_in_bytes", "memory.swappiness")
    if not is_v1:
        limit, swap = ("memory.max", "memory.swap.max")
    try:
        folder.mkdir()
    except OSError as why:
        pytest.skip(f"this user cannot make a memory cgroup: {why}")
    try:
        if not (folder / limit).exists():
            pytest.skip(f"{own} does not give its children the memory controller")
        (folder / limit).write_text(str(64 * MIB))
        if (folder / swap).exists():
            (folder / swap).write_text("0")
        yield folder
    finally:
        mortals.close()
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
        folder.rmdir()


def job_in(cgroup, mortals):
    """Only rank 1 is in it, as under Slurm, where each task has its own."""
    ranks = [mortals.start(rank, 3) for rank in range(3)]
    (cgroup / "cgroup.procs").write_text(str(ranks[1].process.pid))
    enter(ranks)
    return ranks


def test_a_real_kill_of_a_rank(mortals, real_cgroup):
    ranks = job_in(real_cgroup, mortals)
    ranks[1].send("use 200")
    assert ranks[1].wait() == -SIGKILL
    figures = f"cgroup {real_cgroup} used 64 MiB of its limit of 64 MiB"
    assert_all_follow(without(ranks, 1), f"{LOST}it {KILLED}{figures}")
    report, death = mortals.report, mortals.report["death"]
    assert (report["kind"], death["reason"], death["signal"]) == (
        "lost",
        "out_of_memory",
        "SIGKILL",
    )
    assert (death["memory"]["limit"], report["restart"]) == (64 * MIB, "unknown")


def test_a_real_kill_of_a_worker(mortals, real_cgroup):
    ranks = job_in(real_cgroup, mortals)
    assert ranks[1].do("worker 200") == SIGKILL
    ranks[1].send("fail no batch", "exit 1")
    assert_all_follow(without(ranks, 1), f"worker 2 {KILLED}cgroup {real_cgroup} used 64 MiB")
    assert mortals.report["death"]["reason"] == "out_of_memory"


def test_a_real_cgroup_shows_that_another_kill_was_not_for_memory(mortals, real_cgroup):
    ranks = job_in(real_cgroup, mortals)
    ranks[1].signal(SIGKILL)
    assert_all_follow(without(ranks, 1), "not by the kernel's OOM killer (killed from outside,")
    assert (mortals.report["death"]["reason"], mortals.report["restart"]) == ("unknown", "unknown")


class Kernel:
    """What one host's ranks see of the kernel."""

    MOUNTS = """mount --bind "$0/cgroup" /sys/fs/cgroup && mount --bind "$0/vmstat" /proc/vmstat &&
        mount --bind "$0/meminfo" /proc/meminfo && mount --bind "$0/listing" /proc/$$/cgroup &&
        mount --bind "$0/boot" /proc/sys/kernel/random/boot_id && exec "$1" """

    def __init__(self, folder, listing="0::/\n", **files):
        self.folder = folder
        (folder / "cgroup").mkdir(parents=True)
        self.write(boot=folder.name, listing=listing, vmstat="pgfault 1\noom_kill 3\n")
        self.write(meminfo="MemTotal: 8388608 kB\nMemAvailable: 4194304 kB\n", **files)
        self.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", self.MOUNTS, folder]
        if (tried := run([*self.prefix, "true"])).returncode:
            pytest.skip(f"this user cannot mount files over the kernel's: {tried.stderr}")

    def write(self, **files):
        """In place and in one write, as the ranks keep them open."""
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT), "w") as file:
                file.write(f"{text}\n")


def kill(mortals, ranks, kernel, **counts):
    """A rank that saw the new count would rightly take it for another's death."""
    ranks[1].stop()
    kernel.write(**counts)
    ranks[1].signal(SIGKILL)
    statuses(ranks)
    return mortals.report


V1, V2 = "cgroup/memory/job", "cgroup/job"
LAYOUTS = {
    "v1": (
        "5:cpu:/\n4:memory:/job/task\n0::/\n",
        {
            f"{V1}/memory.limit_in_bytes": 2048 * MIB,
            f"{V1}/memory.max_usage_in_bytes": 2048 * MIB,
            f"{V1}/task/memory.limit_in_bytes": 9223372036854771712,
        },
        (f"{V1}/task/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill {}"),
        f"cgroup /sys/fs/{V1} used 2.0 GiB of its limit of 2.0 GiB",
    ),
    "v2": (
        "0::/job/task\n",
        {
            f"{V2}/memory.max": 512 * MIB,
            f"{V2}/memory.peak": 511 * MIB,
            f"{V2}/task/memory.max": "max",
        },
        (f"{V2}/task/memory.events", "max 9\noom 1\noom_kill {}\noom_group_kill 0"),
        f"cgroup /sys/fs/{V2} used 511 MiB of its limit of 512 MiB",
    ),
    "v2 in a container, with no peak": (
        "0::/\n",
        {"cgroup/memory.max": 512 * MIB},
        ("cgroup/memory.events", "oom_kill {}"),
        "cgroup /sys/fs/cgroup has a limit of 512 MiB",
    ),
    "v2 far below its limit": (
        "0::/\n",
        {"cgroup/memory.max": 9000 * MIB, "cgroup/memory.peak": 100 * MIB},
        ("cgroup/memory.events", "oom_kill {}"),
        "the host has 8.0 GiB",
    ),
    "the host": ("0::/\n", {}, ("vmstat", "pgfault 1\noom_kill {}"), "the host has 8.0 GiB"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_laid_out_files_name_the_limit(mortals, layout):
    listing, files, (counter, text), figures = LAYOUTS[layout]
    kernel = Kernel(mortals.folder / "host", listing, **files, **{counter: text.format(3)})
    ranks = mortals.job(2, prefix=kernel.prefix)
    report = kill(mortals, ranks, kernel, **{counter: text.format(4)})
    assert report["message"] == f"it {KILLED}{figures}"


def test_a_kill_in_another_cgroup_is_not_the_ranks(mortals):
    kernel = Kernel(mortals.folder / "host", **{"cgroup/memory.events": "oom_kill 0"})
    ranks = mortals.job(2, prefix=kernel.prefix)
    report = kill(mortals, ranks, kernel, vmstat="pgfault 1\noom_kill 4")
    assert "not by the kernel's OOM killer" in report["message"]


def test_a_rank_on_the_same_host_speaks_although_it_is_no_neighbour(mortals):
    here, there = Kernel(mortals.folder / "here"), Kernel(mortals.folder / "there")
    hosts = lambda rank: {"prefix": (here if rank in (1, 3) else there).prefix}
    ranks = mortals.job(5, hosts)
    kill(mortals, ranks, here, vmstat="pgfault 1\noom_kill 4")
    for rank in without(ranks, 1):
        assert f"{LOST}it {KILLED}the host has 8.0 GiB" in rank.errors.splitlines()[-1]


def test_with_no_rank_left_on_the_host_only_the_last_figures_are_known(mortals):
    files = {"max": 512 * MIB, "current": 510 * MIB, "events": "oom_kill 0"}
    files["stat"] = f"active_file {4 * MIB}\ninactive_file {6 * MIB}"
    here = Kernel(mortals.folder / "here", **{f"cgroup/memory.{k}": v for k, v in files.items()})
    ranks = mortals.job(2, lambda rank: {"prefix": here.prefix if rank else ()})
    report = kill(mortals, ranks, here, **{"cgroup/memory.events": "oom_kill 1"})
    assert report["message"].startswith(
        "its process ended without a word (killed, crashed, or _exit); memory was short: "
        "cgroup /sys/fs/cgroup used 500 MiB of its limit of 512 MiB, and the rank held "
    )
    assert (report["death"]["reason"], report["restart"]) == ("unknown", "unknown")


def test_a_kill_that_the_rank_has_outlived_is_not_its_own(mortals):
    kernel = Kernel(mortals.folder / "host")
    ranks = mortals.job(2, prefix=kernel.prefix)
    reads = lambda: int(Path(f"/proc/{ranks[1].process.pid}/io").read_text().split()[1])
    kernel.write(vmstat="pgfault 1\noom_kill 4")
    for _ in range(3):  # It reads its counts once a second, and has sent them before the next time.
        before = reads()
        wait_until(lambda before=before: reads() > before + 500, "the rank to read its counts")
    assert "not by the kernel's OOM killer" in kill(mortals, ranks, kernel)["message"]
