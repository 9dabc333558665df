"""Hosts for a test's ranks: network namespaces, joined by bridges in one more."""

import contextlib
import itertools
import os
import shutil

import pytest

from support import run, run_ok

NAMES = itertools.count()


class Hosts:
    def __init__(self, count):
        self.numbers = range(count)
        self.tag = f"unhang-test-{os.getpid()}-{next(NAMES)}"

    def ip(self, host, *commands):
        for command in commands:
            run_ok(["ip", "-n", f"{self.tag}-{host}", *command.split()])

    def add_network(self, interface, address):
        """Connects all hosts. `address` has a place for the host's number."""
        self.ip("switch", f"link add {interface} up type bridge")
        for host in self.numbers:
            far_end = f"peer name {interface} netns {self.tag}-{host}"
            port = f"{interface}-{host}"
            self.ip("switch", f"link add {port} up master {interface} type veth {far_end}")
            self._raise(host, interface, address)

    def add_dead_end(self, interface, address):
        for host in self.numbers:
            self.ip(host, f"link add {interface}-end up type veth peer name {interface}")
            self._raise(host, interface, address)

    def _raise(self, host, interface, address):
        self.ip(
            host,
            f"address add {address.format(host + 1)} dev {interface} nodad",
            f"link set {interface} up",
        )

    def on(self, host):
        return {"prefix": ["ip", "netns", "exec", f"{self.tag}-{host}"]}

    def as_node(self, host, names):
        """Runs a command on a host that is called nodeN, and has `names` as its /etc/hosts."""
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        renamed = ["unshare", "--uts", "--mount", "sh", "-c", script, f"node{host}", names]
        return [*self.on(host)["prefix"], *renamed]

    def unplug(self, host, interface="eth0"):
        self.ip("switch", f"link set {interface}-{host} nomaster")

    def plug(self, host, interface="eth0"):
        self.ip("switch", f"link set {interface}-{host} master {interface}")

    def connections(self, host):
        listing = run_ok([*self.on(host)["prefix"], "ss", "-Htn", "state", "established"]).stdout
        return {tuple(line.split()[2:4]) for line in listing.splitlines()}


@contextlib.contextmanager
def make_hosts(count):
    """Hosts that have only their loopback so far."""
    if not (shutil.which("ip") and shutil.which("ss")):
        pytest.skip("iproute2 is not installed")
    hosts = Hosts(count)
    with contextlib.ExitStack() as made:
        for host in ["switch", *hosts.numbers]:
            if run(["ip", "netns", "add", name := f"{hosts.tag}-{host}"]).returncode != 0:
                pytest.skip("network namespaces cannot be made here")
            made.callback(run_ok, ["ip", "netns", "delete", name])
            hosts.ip(host, "link set lo up")
        yield hosts
