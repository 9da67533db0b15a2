"""A job's one task on each node. It supervises that node's ranks, and reports to the launcher."""

import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import psutil

from trainrelay.distributed.communicator import RankInfo
from trainrelay.errors import Interrupted
from trainrelay.process import child, fork_server
from trainrelay.process.job import Job
from trainrelay.process.launchers import torchrun
from trainrelay.process.launchers.rank_reports import RankMessage, catch_stop_signals
from trainrelay.process.launchers.slurm import mailbox
from trainrelay.process.launchers.slurm.mailbox import POLL_SECONDS, Arrived, Mailbox, Quit, Start
from trainrelay.process.supervise import Supervisor, stopping_children

# What torchrun tells a rank.
_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
# The other ranks may use rank 0's store until they end.
_stores: list[object] = []


def run_node(folder: Path, job_module: str) -> None:
    """What submitit calls. Its own handlers, which would requeue the job, are replaced."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    node = Node(folder, catch_stop_signals())
    fork_server.start(import_ahead=[job_module])
    with node.reserve_port() as reserved:
        node.reports.put(Arrived(*_address_of(reserved)))
        node.serve()


class Node:
    def __init__(self, folder: Path, stop_signals: list[int]) -> None:
        key = os.environ.pop(mailbox.KEY)
        self.index, self.count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
        self.orders = Mailbox(folder / mailbox.ORDERS, key)
        self.reports = Mailbox.of_node(folder, self.index, key)
        self.stop_signals, self.stop = stop_signals, threading.Event()
        self.unheard_seconds = 0.0
        self.outbox: deque[RankMessage] = deque()
        self.supervisors: dict[threading.Thread, Supervisor] = {}
        # The messages of a rank are sent by the thread that supervises it.
        self.sender = threading.local()
        child.connect(lambda sent: self.outbox.append((getattr(self.sender, "rank", 0), sent)))

    def reserve_port(self) -> socket.socket:
        """A port on the interface that the ranks use: loopback, the user's choice, or any."""
        if self.count == 1:
            torchrun.use_loopback()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        addresses = psutil.net_if_addrs().get(interface, [])
        return _bind(
            next((each.address for each in addresses if each.family == socket.AF_INET), ""), 0
        )

    def serve(self) -> None:
        while not self.supervisors or any(each.is_alive() for each in self.supervisors):
            self._read_orders()
            if self.stop_signals or self.unheard_seconds > mailbox.LEASE_SECONDS:
                self.stop.set()
            if self.stop.is_set() and not self.supervisors:
                self.outbox.append((0, child.as_failure(Interrupted(signal.SIGTERM))))
                break
            if self.unheard_seconds > 2 * mailbox.LEASE_SECONDS:
                break  # The ranks hang, and end with this process.
            if any(each.pid is None for each in self.supervisors.values()):
                child.heartbeat()  # The fork server is still importing.
            self._report()
            time.sleep(POLL_SECONDS)
        self._report()

    def _read_orders(self) -> None:
        # Polls are counted, so that a suspended job or a stalled file system does not use it up.
        self.unheard_seconds += POLL_SECONDS
        for order in self.orders.take():
            self.unheard_seconds = 0
            match order:
                case Start():
                    self._start_ranks(order)
                case mailbox.Stop():
                    self.stop.set()
                case Quit():
                    self.stop.set()
                    with stopping_children():
                        for thread in self.supervisors:
                            thread.join()

    def _start_ranks(self, start: Start) -> None:
        sys.path[:] = start.path
        here = start.processes // self.count
        for local in range(here):
            number = self.index * here + local
            rank = RankInfo(number, start.processes, local, here, local, *start.rendezvous)
            what = f"rank {number} of Slurm job {os.environ['SLURM_JOB_ID']}"
            supervisor = Supervisor(what, stop=self.stop)
            arguments = supervisor, start, rank
            thread = threading.Thread(target=self._supervise, args=arguments, daemon=True)
            self.supervisors[thread] = supervisor
            thread.start()

    def _supervise(self, supervisor: Supervisor, start: Start, rank: RankInfo) -> None:
        self.sender.rank = rank.global_rank
        try:
            result = supervisor.run(Job(_run_rank, start.job, rank), start.job_module)
            child.send(child.JobResult(result))
        except BaseException as error:
            child.send(child.as_failure(error))
        child.send(child.Exited())

    def _report(self) -> None:
        if messages := [self.outbox.popleft() for _ in range(len(self.outbox))]:
            # Any message is a sign of life, so one heartbeat stands for all.
            news = [each for each in messages if not isinstance(each[1], child.Heartbeat)]
            self.reports.put(*(news or messages[:1]))


def _run_rank(job: bytes, rank: RankInfo) -> Any:
    child.rank = rank
    if rank.world_size > 1:
        os.environ.update(zip(_VARIABLES, map(str, rank[:4] + rank[5:]), strict=True))
        if rank.global_rank == 0:
            is_address = rank.host.replace(".", "").isdecimal()
            _stores.append(torchrun.serve_store(_bind(rank.host if is_address else "", rank.port)))
    return pickle.loads(job).run()


def _bind(address: str, port: int) -> socket.socket:
    """Rank 0 can bind the port that its node has reserved, since the node never listens on it."""
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    bound.bind((address, port))
    return bound


def _address_of(reserved: socket.socket) -> tuple[str, int]:
    address, port = reserved.getsockname()
    return socket.gethostname() if address == "0.0.0.0" else address, port
