"""Ranks on this machine, started by torchrun's own agent."""

import logging
import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from torch._C._distributed_c10d import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from trainrelay.distributed.process_group import RankInfo
from trainrelay.errors import Interrupted, Killed, RankLost, TrainrelayError
from trainrelay.process import child
from trainrelay.process.supervise import death
from trainrelay.process.tether import HOST, reserve_port
from trainrelay.runs.context import RunContext
from trainrelay.training.engines.reports import GONE, Reports

_TICK = 0.1


def launch(job: str, context: RunContext, index: int, *more: Any) -> Any:
    """Each rank calls `job` with these arguments and its `RankInfo`. Gives the lead's result.

    The ranks are forks of this process and stay in its process group, so they end when it does.
    """
    count = context.loaded.stages[index].recipe.train.processes
    pkgutil.resolve_name(job)  # imported once, for all
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(count)]
    agent = _Agent(count, job, pickle.dumps((context, index, *more)), [end for _, end in pipes])
    reports, ranks = Reports(count), {end: rank for rank, (end, _) in enumerate(pipes)}
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    agent.start()
    told = set()
    while not reports.are_in:
        has_ended = not agent.is_alive()
        ready = wait(list(ranks), 0 if has_ended else _TICK)
        if has_ended and not ready:
            break
        for end in (each for each in ranks if each in ready):
            reports.take(ranks[end], *end.recv())
        for process in multiprocessing.active_children() if signals else ():
            if process not in told:
                told.add(process)
                process.terminate()
    return reports.outcome(agent.failure)


class _Agent(threading.Thread):
    """In a thread, where it installs no signal handlers: its own would kill the ranks unsaved."""

    def __init__(self, count: int, *arguments: Any) -> None:
        super().__init__(name="trainrelay-torchrun", daemon=True)
        self.count, self.arguments = count, arguments
        self.failure: TrainrelayError = RankLost("a training process ended without a word")

    def run(self) -> None:
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
        loopback = socket.if_indextoname(1)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        try:
            # The agent shares this store. One of its own would listen on every address.
            reserved = reserve_port()
            port = reserved.getsockname()[1]
            self._store = TCPStore(
                HOST, port, is_master=True, multi_tenant=True, master_listen_fd=reserved.detach()
            )
            elastic_launch(self._config(port), _be_rank)(*self.arguments)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode in (-signal.SIGINT, -signal.SIGTERM):
                self.failure = Interrupted(-failure.exitcode)
            else:
                self.failure = Killed(
                    f"the training process of rank {rank} {death(failure.exitcode)}"
                )
        except Exception as error:
            self.failure = Killed(f"torchrun failed: {error}")

    def _config(self, port: int) -> LaunchConfig:
        return LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=self.count,
            run_id="trainrelay",
            rdzv_backend="static",
            rdzv_endpoint=f"{HOST}:{port}",
            rdzv_configs={"rank": 0},
            local_addr=HOST,
            max_restarts=0,
            monitor_interval=_TICK,
            start_method="fork",
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        )


def _be_rank(job: str, arguments: bytes, channels: list[Connection]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    rank = RankInfo.from_engine()
    child.connect(channels[rank.global_rank])
    child.perform(lambda: pkgutil.resolve_name(job)(*pickle.loads(arguments), rank))
    with suppress(Exception):
        child.tidy()
    child.send(GONE, None)
    # multiprocessing's own exit would wait for the loader's workers, which ignore SIGTERM.
    os._exit(0)
