"""A real Slurm cluster of two nodes on loopback, from Debian's packages.

Each node has four CPUs and two harmless devices that Slurm takes for GPUs. A job in the partition
`urgent` preempts those in `main`. Commands reach it, and no other cluster, through SLURM_CONF.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from trainrelay.process.tether import HOST, reserve_port

NODES = "one", "two"

_PROGRAMS = "munged", "mungekey", "slurmctld", "slurmd", "sbatch", "setpriv"
_SECONDS = 200
_SETTINGS = {
    "ClusterName": "tests",
    "SlurmUser": "root",
    "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
    # A container has no cgroups to give, and fewer CPUs than the nodes claim.
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SlurmdParameters": "config_overrides",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "GresTypes": "gpu",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "CANCEL",
    "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
    "ReturnToService": 2,
    # The machine may be very busy.
    "MessageTimeout": 60,
    "BatchStartTimeout": 120,
    "KillWait": 60,
}


class Cluster:
    def __init__(self, folder):
        self.folder, self.environment = folder, {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        options = {"env": os.environ | self.environment, "cwd": self.folder, "text": True}
        return subprocess.check_output(list(map(str, command)), **options).strip()

    def jobs(self, field="%i"):
        """Those that have not ended."""
        return self.run("squeue", "--noheader", "--sort=i", f"--format={field}").splitlines()

    def job(self, id, field):
        return self.run("squeue", "-h", "--states=all", f"--jobs={id}", f"--format={field}")

    def set_node(self, name, state):
        self.run("scontrol", "update", f"NodeName={name}", f"State={state}", "Reason=a test")

    def reset(self):
        if jobs := self.jobs():
            self.run("scancel", "--quiet", "--full", "--signal=KILL", *jobs)
        self.wait_until(lambda: not self.jobs())
        for name in self.run("sinfo", "-hN", "-pmain", "--states=drain,down", "-o%N").split():
            with suppress(subprocess.CalledProcessError):  # It has just returned by itself.
                self.set_node(name, "resume")
        self.wait_until(self.is_idle)

    def is_idle(self):
        return self.run("sinfo", "-hN", "-pmain", "-o%t").split() == ["idle"] * len(NODES)

    def wait_until(self, condition):
        deadline = time.monotonic() + _SECONDS
        while not (found := condition()):
            logs = (each.read_text()[-1500:] for each in self.folder.glob("*.log"))
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(0.2)
        return found


@contextmanager
def slurm_cluster():
    """Without the packages, or as another user than root, it skips, except in CI."""
    if os.getuid() or not all(map(shutil.which, _PROGRAMS)):
        missing = "it needs root, and: apt-get install slurmctld slurmd slurm-client munge"
        (pytest.fail if os.environ.get("CI") and not os.getuid() else pytest.skip)(missing)
    if not _is_host_loopback():
        pytest.skip(f"Slurm listens on the host name's address, so /etc/hosts must make it {HOST}")
    with ExitStack() as stack:
        # Not under pytest's folder, since the paths of sockets must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainrelay-slurm-")))
        cluster = Cluster(folder)
        # Slurm can bind these ports while they are held, and nothing else is given them.
        ports = [stack.enter_context(reserve_port()).getsockname()[1] for _ in range(3)]
        _configure(folder, *ports)

        def start(name, *command):
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM", *command],
                env=os.environ | cluster.environment,
                cwd=folder,
                stdout=stack.enter_context((folder / f"{name}.log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)

        cluster.run("mungekey", "--create", f"--keyfile={folder}/key-file")
        files = [f"--{kind}={folder}/{kind}" for kind in ("key-file", "pid-file", "seed-file")]
        start("munge", "munged", "--foreground", "--force", f"--socket={folder}/socket", *files)
        cluster.wait_until((folder / "pid-file").exists)
        start("controller", "slurmctld", "-D")
        for name in NODES:
            start(name, "slurmd", "-D", "-N", name)
        cluster.wait_until(cluster.is_idle)
        stack.callback(cluster.reset)
        yield cluster


def _is_host_loopback():
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname()) == HOST
    return False


def _configure(folder, controller_port, *node_ports):
    host = socket.gethostname().partition(".")[0]
    settings = _SETTINGS | {
        "SlurmctldHost": f"{host}({HOST})",
        "SlurmctldPort": controller_port,
        "AuthInfo": f"socket={folder}/socket",
        "StateSaveLocation": folder / "state",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmdPidFile": folder / "%n.pid",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for name, port in zip(NODES, node_ports, strict=True):
        place = f"NodeHostname={host} NodeAddr={HOST} Port={port}"
        lines.append(f"NodeName={name} {place} CPUs=4 RealMemory=4000 Gres=gpu:a100:2")
    lines.append(f"PartitionName=DEFAULT Nodes={','.join(NODES)} State=UP")
    lines.append("PartitionName=main Default=YES MaxTime=600 GraceTime=300 PriorityTier=1")
    lines.append("PartitionName=urgent PriorityTier=2")
    (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu[0-1]\n")
    for number, device in enumerate(["/dev/null", "/dev/zero"]):
        (folder / f"gpu{number}").symlink_to(device)
