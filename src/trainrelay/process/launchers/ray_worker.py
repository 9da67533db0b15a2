"""A Ray Train worker. It supervises one rank, as the flow supervises one training process.

The rank is a child of its own, because it needs a main thread for signals, a fixed hash seed, and
a process that can fork loader workers.
"""

import os
import pickle
from collections import deque
from threading import Event, Thread
from typing import Any, NamedTuple

from trainrelay import __version__
from trainrelay.distributed.communicator import RankInfo
from trainrelay.errors import UsageError
from trainrelay.process import channel, child, fork_server
from trainrelay.process.job import Job
from trainrelay.process.launchers.rank_reports import POLL_SECONDS, RankMessage
from trainrelay.process.supervise import Supervisor


class WorkerRequest(NamedTuple):
    job: bytes
    job_module: str
    environment: dict[str, str]
    """Not in Ray's runtime environment, which its dashboard shows: it may hold a password."""
    driver_node: str
    version: str


class Mailbox:
    """A Ray actor that carries messages to the driver, and its request to stop to the workers."""

    def __init__(self) -> None:
        self._messages: list[RankMessage] = []
        self._stop = False

    def put(self, messages: list[RankMessage]) -> bool:
        """Returns whether the run has been asked to stop."""
        self._messages += messages
        return self._stop

    def take_all(self, stop: bool) -> list[RankMessage]:
        messages, self._messages, self._stop = self._messages, [], stop
        return messages


def run_worker(request: WorkerRequest, mailbox: Any) -> None:
    import ray.train.torch

    rank = RankInfo.from_environment(gpu=ray.train.torch.get_device().index or 0)
    outbox: deque[RankMessage] = deque()
    child.connect(lambda message: outbox.append((rank.global_rank, message)))
    child.heartbeat()
    stop, node = Event(), ray.get_runtime_context().get_node_id()
    supervisor = Thread(target=_supervise_rank, args=(request, rank, node, stop))
    supervisor.start()
    while supervisor.is_alive() or outbox:
        supervisor.join(POLL_SECONDS)
        if ray.get(mailbox.put.remote([outbox.popleft() for _ in range(len(outbox))])):
            stop.set()


def _supervise_rank(request: WorkerRequest, rank: RankInfo, node: str, stop: Event) -> None:
    try:
        _check_node(request, rank, node)
        os.environ.update(request.environment)
        fork_server.start(import_ahead=())
        supervisor = Supervisor(f"the training process of rank {rank.global_rank}", stop=stop)
        result = supervisor.run(Job(_run_rank, request.job, rank), preload=request.job_module)
        channel.send(channel.Result(result))
    except BaseException as error:
        channel.send(child.as_failure(error))
    fork_server.stop()
    channel.send(channel.Exited())


def _check_node(request: WorkerRequest, rank: RankInfo, node: str) -> None:
    if request.version != __version__:
        raise UsageError(
            f"the Ray node of rank {rank.global_rank} has trainrelay {__version__}, and the run "
            f"was started with {request.version}; install the same release on every node"
        )
    store = request.environment.get("MLFLOW_TRACKING_URI", "sqlite")
    if node != request.driver_node and store.startswith("sqlite"):
        raise UsageError(
            f"rank {rank.global_rank} is on another Ray node, which cannot use a store that is "
            "a file on this one; set MLFLOW_TRACKING_URI to a server that every node can reach"
        )


def _run_rank(job: bytes, rank: RankInfo) -> Any:
    child.rank = rank
    return pickle.loads(job).run()
