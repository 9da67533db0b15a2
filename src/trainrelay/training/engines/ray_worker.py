"""A Ray Train worker. It supervises one rank, as the flow supervises one training process.

The rank is a child of its own, because it needs a main thread for signals, a fixed hash seed, and
a process that can fork loader workers.
"""

import os
import pickle
import pkgutil
import threading
from collections import deque
from typing import Any, NamedTuple

from trainrelay import __version__
from trainrelay.distributed.process_group import RankInfo
from trainrelay.errors import UsageError
from trainrelay.process import child, spawn, supervise
from trainrelay.runs.context import SETTINGS
from trainrelay.training.engines.reports import GONE

TICK = 0.1

Message = tuple[int, str, Any]
"""A rank, and the kind and content of what it reports."""


class Order(NamedTuple):
    job: str
    arguments: bytes
    environment: dict[str, str]
    """Not in Ray's runtime environment, which its dashboard shows: it may hold a password."""
    node: str
    """The driver's."""
    version: str


class Mailbox:
    """An actor between the workers and the driver."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._stop = False

    def put(self, messages: list[Message]) -> bool:
        """Returns whether the run has been asked to stop."""
        self._messages += messages
        return self._stop

    def empty(self, stop: bool) -> list[Message]:
        messages, self._messages, self._stop = self._messages, [], stop
        return messages


def work(order: Order, mailbox: Any) -> None:
    import ray.train.torch

    rank = RankInfo.from_engine(gpu=ray.train.torch.get_device().index or 0)
    post = _Post(rank.global_rank, lambda messages: ray.get(mailbox.put.remote(messages)))
    child.connect(post)
    post.start()
    child.beat()
    is_away = ray.get_runtime_context().get_node_id() != order.node
    child.perform(lambda: _supervise(order, rank, is_away, post.stop))
    child.send(GONE, None)
    post.close()


def _supervise(order: Order, rank: RankInfo, is_away: bool, stop: threading.Event) -> Any:
    if order.version != __version__:
        raise UsageError(
            f"the Ray node of rank {rank.global_rank} has trainrelay {__version__}, and the run "
            f"was started with {order.version}; install the same release on every node"
        )
    if is_away and order.environment.get("MLFLOW_TRACKING_URI", "sqlite").startswith("sqlite"):
        raise UsageError(
            f"rank {rank.global_rank} is on another Ray node, which cannot use a store that is "
            "a file on this one; set MLFLOW_TRACKING_URI to a server that every node can reach"
        )
    os.environ.update(order.environment)
    spawn.start(preload=())
    try:
        what = f"the training process of rank {rank.global_rank}"
        return supervise.call(f"{__name__}:be_rank", order, rank, what=what, stop=stop)
    finally:
        spawn.stop()


def be_rank(order: Order, rank: RankInfo) -> Any:
    context, *arguments = pickle.loads(order.arguments)
    context.outage_retry.on_wait = child.beat
    context.stored(SETTINGS)  # which fails if the artifacts lie in a folder that this node lacks
    return pkgutil.resolve_name(order.job)(context, *arguments, rank)


class _Post(threading.Thread):
    """Takes a rank's reports to the mailbox, and brings back a request to stop."""

    def __init__(self, rank: int, deliver: Any) -> None:
        super().__init__(name="trainrelay-post", daemon=True)
        self.rank, self.deliver = rank, deliver
        self.stop, self._closed = threading.Event(), threading.Event()
        self._waiting: deque[Message] = deque()

    def send(self, message: tuple[str, Any]) -> None:
        self._waiting.append((self.rank, *message))

    def run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(TICK)
            if self.deliver([self._waiting.popleft() for _ in range(len(self._waiting))]):
                self.stop.set()

    def close(self) -> None:
        self._closed.set()
        self.join()
