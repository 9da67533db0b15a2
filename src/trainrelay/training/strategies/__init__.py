"""The ways to train in several processes.

To add one, write `NAME.py` here with a `STRATEGY`, and list NAME in the recipe's `train.strategy`.
"""

from importlib import import_module

import torch

from trainrelay.distributed.process_group import init_process_group
from trainrelay.distributed.rank import RankInfo
from trainrelay.training.strategies.base import Strategy


def start_strategy(name: str, device: torch.device, rank: RankInfo) -> Strategy:
    if rank.world_size == 1:
        return Strategy(device)
    init_process_group(rank, device)
    # Imported only now, because that is slow and one process has no use for it.
    strategy: Strategy = import_module(f"{__name__}.{name}").STRATEGY(device, rank)
    return strategy
