"""Brings the states of every rank's metrics together on the lead.

torchmetrics can do it, but only if each rank has seen a batch, and for some as many as the others.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from trainrelay import tree
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import RecipeError


def keep_local(metrics: Mapping[str, Any]) -> list[Metric]:
    """Each metric and those within it. None of them will talk to another rank by itself."""
    found: list[Metric] = []
    for name, metric in metrics.items():
        modules = metric.modules() if isinstance(metric, torch.nn.Module) else ()
        if not (inner := [each for each in modules if isinstance(each, Metric)]):
            raise RecipeError(
                f"the objective's metric {name} is no torchmetrics.Metric, so what several "
                "processes have measured cannot be added up"
            )
        found += inner
    for each in found:
        each.sync_on_compute = each.dist_sync_on_step = each._to_sync = False
    return found


def merge(metrics: list[Any], has_scored: bool, comm: Communicator, device: torch.device) -> None:
    own = [{name: getattr(each, name) for name in each._reductions} for each in metrics]
    own = tree.to_device(own, torch.device("cpu"))
    ranks = [tree.to_device(each, device) for each in comm.gather(has_scored and own) if each]
    for metric, states in zip(metrics, zip(*ranks, strict=True), strict=False):
        for name, reduce in metric._reductions.items():
            values = [state[name] for state in states]
            if isinstance(values[0], list):
                setattr(metric, name, [item for items in values for item in items])
            elif reduce is dim_zero_cat:
                setattr(metric, name, dim_zero_cat(values))
            else:
                setattr(metric, name, (reduce or torch.as_tensor)(torch.stack(values)))
        metric._computed = None
