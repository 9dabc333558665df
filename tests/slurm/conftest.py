"""A real Slurm of two nodes. Each is a network namespace, which nothing outside can reach."""

import contextlib
import os
import shutil
import subprocess

import pytest

from hosts import make_hosts
from support import clean_env, kill_tree, run, run_ok, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0(198.51.100.1)
SlurmUser=root
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[0-1] NodeAddr=198.51.100.[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, hosts, folder):
        self.hosts, self.names = hosts, folder / "hosts"
        self.env = {"SLURM_CONF": folder / "slurm.conf"}
        self.env["SLURM_CONF"].write_text(CONFIGURATION.format(folder=folder))
        # No cgroup is used, but slurmd stops if it has to guess their version and finds none.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.names.write_text("127.0.0.1 localhost\n198.51.100.1 node0\n198.51.100.2 node1\n")

    def on(self, node, *command):
        return [*self.hosts.as_node(node, self.names), *command]

    def run(self, *command, cwd=None, **env):
        return run(self.on(0, *command), env=self.env | env, cwd=cwd, timeout=100)

    def submit(self, script, *options, **env):
        command = self.on(0, "sbatch", "--parsable", *options, script)
        return run_ok(command, env=self.env | env, cwd=script.parent).stdout.strip()

    def wait(self, job):
        """The job's fields, once it has ended for good."""

        def ended():
            words = self.run("scontrol", "--oneliner", "show", "job", job).stdout.split()
            fields = dict(word.split("=", 1) for word in words if "=" in word)
            return fields["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT") and fields

        return wait_until(ended, f"job {job} to end", 240)


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        pytest.skip("needs root, and Debian's Slurm: run scripts/setup.sh slurmctld")
    folder = tmp_path_factory.mktemp("slurm")
    with make_hosts(2) as hosts, contextlib.ExitStack() as daemons:
        hosts.add_network("eth0", "198.51.100.{}/24")
        slurm = Slurm(hosts, folder)
        for node, daemon in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")]:
            log = daemons.enter_context(open(folder / f"{daemon}{node}.log", "w"))
            options = {"env": clean_env(**slurm.env), "stdout": log, "stderr": log}
            daemons.callback(kill_tree, subprocess.Popen(slurm.on(node, daemon, "-D"), **options))
        idle = lambda: slurm.run("sinfo", "--noheader", "--format=%D %t").stdout == "2 idle\n"
        wait_until(idle, f"Slurm to start; its logs are in {folder}", 60)
        yield slurm
        slurm.run("scancel", "--me")
