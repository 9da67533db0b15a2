"""A process's place among the ranks of a job. It needs no torch."""

import os
from typing import NamedTuple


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
