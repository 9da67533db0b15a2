"""A communicator over torch.distributed."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from trainrelay.distributed.communicator import Communicator, RankInfo
from trainrelay.errors import RankLost

T = TypeVar("T")

# A rank may wait out another's outage or slow start. What counts as a hang is train.hang_timeout.
_FOREVER = timedelta(days=20)


def init_process_group(rank: RankInfo, device: torch.device) -> None:
    """Make the default process group, which carries the model's tensors."""
    store = TCPStore(rank.host, rank.port, timeout=_FOREVER)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=PrefixStore("trainrelay", store),
        rank=rank.global_rank,
        world_size=rank.world_size,
        timeout=_FOREVER,
    )


@contextmanager
def report_lost_peers() -> Iterator[None]:
    """A rank that fails only because another has gone says so, and is not taken for the cause."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError, which names the file of its transport.
        is_transport = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        if dist.is_initialized() and is_transport:
            cause = str(error).partition("\n")[0]
            raise RankLost(f"a training process lost the others: {cause}") from None
        raise


class GlooCommunicator(Communicator):
    """It has a process group of its own, for one thread at a time. It never waits for a GPU."""

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo", timeout=_FOREVER)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self._group)
        return values

    def gather(self, value: T) -> list[T]:
        values: list[Any] | None = [None] * self.world_size if self.is_rank_zero else None
        dist.gather_object(value, values, 0, self._group)
        return values or []

    def all_to_all(self, values: list[T]) -> list[T]:
        blobs = [pickle.dumps(value) for value in values]
        sent = torch.tensor([len(blob) for blob in blobs], device="cpu")
        dist.all_to_all_single(sizes := torch.empty_like(sent), sent, group=self._group)
        ours = torch.frombuffer(bytearray().join(blobs), dtype=torch.uint8)
        theirs = ours.new_empty(int(sizes.sum()))
        dist.all_to_all_single(theirs, ours, sizes.tolist(), sent.tolist(), self._group)
        return [pickle.loads(part.numpy().data) for part in theirs.split(sizes.tolist())]

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def all_reduce_sum(self, number: float) -> float:
        tensor = torch.tensor(number, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.SUM, self._group)
        return tensor.item()

    def all_reduce_max(self, *numbers: int) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()
