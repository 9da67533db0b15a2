"""The ranks that train one stage together, and the collectives between them. It needs no torch."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from trainrelay.errors import RankLost, TrainrelayError

T = TypeVar("T")


class RankInfo(NamedTuple):
    """Only a launcher fills it in, so a RANK in the user's own environment has no effect."""

    global_rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    gpu: int = 0
    host: str = ""
    port: int = 0
    """Where the launcher's store listens."""

    @staticmethod
    def from_environment(gpu: int | None = None) -> "RankInfo":
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
        number, size, local, neighbours, port = (int(os.environ[name]) for name in names)
        gpu = local if gpu is None else gpu
        return RankInfo(number, size, local, neighbours, gpu, os.environ["MASTER_ADDR"], port)


ONLY_RANK = RankInfo()


class Communicator:
    """This base class is for one process. With several, all make the same calls in order."""

    rank = 0
    world_size = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return [value]

    def gather(self, value: T) -> list[T]:
        """Each rank's value on rank 0, and nothing on the others."""
        return [value]

    def all_to_all(self, values: list[T]) -> list[T]:
        """Sends each rank its one of `values`. Returns what each rank has sent to this one."""
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def all_reduce_sum(self, number: float) -> float:
        return number

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The greatest of each number over the ranks. It is cheap enough for every step."""
        return list(numbers)

    def on_each_rank(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`. If it fails on any rank, it fails on all."""
        try:
            result = work()
        except Exception as error:
            shared = error
            if not isinstance(error, TrainrelayError):
                shared = RankLost(f"rank {self.rank} failed: {error!r}")
            first = next(filter(None, self.all_gather(shared)))
            # Ranks that catch an error must all catch the same one.
            if shared is error and type(first) is not type(error):
                raise first from None
            raise
        if failure := next(filter(None, self.all_gather(None)), None):
            raise failure
        return result

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """The result or the error of `work`, which only rank 0 does."""
        result: Any = self.on_each_rank(work if self.is_rank_zero else lambda: None)
        return self.broadcast(result)  # type: ignore[no-any-return]


SINGLE_PROCESS = Communicator()
