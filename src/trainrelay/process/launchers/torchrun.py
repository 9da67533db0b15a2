"""Ranks on this machine, started by torchrun's own agent."""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from trainrelay.distributed.communicator import RankInfo
from trainrelay.errors import Interrupted, Killed, RankLost
from trainrelay.process import child, fork_server
from trainrelay.process.job import Job, Resources
from trainrelay.process.launchers.rank_reports import POLL_SECONDS, RankReports, catch_stop_signals
from trainrelay.process.supervise import describe_exit
from trainrelay.process.tether import HOST, reserve_port


def launch(job: Job[Any], resources: Resources) -> Any:
    """The ranks are forks of this process and stay in its process group, so they end with it."""
    os.environ.update(fork_server.BEFORE_FORKING)
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(resources.processes)]
    ranks = {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
    reports = RankReports(len(ranks), RankLost("a training process ended without a word"))
    stop_signals, terminated = catch_stop_signals(), set()
    # In a thread the agent installs no signal handlers. Its own would kill the ranks unsaved.
    arguments = pickle.dumps(job), [sender for _, sender in pipes], reports
    agent = threading.Thread(target=_run_agent, args=arguments, daemon=True)
    agent.start()
    while not reports.complete:
        has_ended = not agent.is_alive()
        ready = wait(list(ranks), 0 if has_ended else POLL_SECONDS)
        if has_ended and not ready:
            break
        for receiver in (each for each in ranks if each in ready):
            reports.add(ranks[receiver], receiver.recv())
        for process in multiprocessing.active_children() if stop_signals else ():
            if process not in terminated:
                terminated.add(process)
                process.terminate()
    return reports.result()


def use_loopback() -> None:
    """For ranks that are all on this machine."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))


def serve_store(bound: socket.socket) -> object:
    """The store through which ranks find each other. It listens for as long as it is kept."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address, port = bound.getsockname()
    host = HOST if address == "0.0.0.0" else address
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=bound.detach())


def _run_agent(job: bytes, senders: list[Connection], reports: RankReports) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
    use_loopback()
    try:
        # The agent shares this store while it lives. One of its own would listen on every address.
        reserved = reserve_port()
        port = reserved.getsockname()[1]
        _store = serve_store(reserved)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=len(senders),
            run_id="trainrelay",
            rdzv_backend="static",
            rdzv_endpoint=f"{HOST}:{port}",
            rdzv_configs={"rank": 0},
            local_addr=HOST,
            max_restarts=0,
            monitor_interval=POLL_SECONDS,
            start_method="fork",
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        )
        elastic_launch(config, _run_rank)(job, senders)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode in (-signal.SIGINT, -signal.SIGTERM):
            reports.launcher_error = Interrupted(-failure.exitcode)
        else:
            how = describe_exit(failure.exitcode)
            reports.launcher_error = Killed(f"the training process of rank {rank} {how}")
    except Exception as error:
        reports.launcher_error = Killed(f"torchrun failed: {error}")


def _run_rank(job: bytes, senders: list[Connection]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for name in fork_server.BEFORE_FORKING:
        del os.environ[name]
    child.rank = RankInfo.from_environment()
    child.connect(senders[child.rank.global_rank].send)
    child.run_and_report(job)
    with suppress(Exception):
        child.run_exit_handlers()
    child.send(child.Exited())
    # multiprocessing's own exit would wait for the DataLoader's workers, which ignore SIGTERM.
    os._exit(0)
