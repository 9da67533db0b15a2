"""Weights each micro-batch by the number of items that its loss is the mean of."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trainrelay import tree
from trainrelay.errors import RecipeError
from trainrelay.training.strategies.base import Strategy


class WeightedBatches(NamedTuple):
    """What this process runs through the model in a step."""

    by_number: dict[int, Any]
    """The micro-batches, by their number in the step, which seeds the forward pass."""
    weights: Sequence[float]
    total: float
    """The sum of the weights over all processes."""


def find_weight_method(objective: Any) -> Callable[[Any], Any] | None:
    """None if the objective's `weight` is something else, such as a loss's class weights."""
    method = getattr(objective, "weight", None)
    if not inspect.isroutine(method):
        of_class = getattr(type(objective), "weight", None)
        method = of_class.__get__(objective) if inspect.isfunction(of_class) else None
    try:
        inspect.signature(method).bind("batch")  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return method


def is_from_zoo(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("trainrelay.")


def call_weight(method: Callable[[Any], Any], batch: Any) -> float:
    given = method(batch)
    try:
        weight = float(given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        found = repr(given) if isinstance(given, int | float | None) else tree.describe(given)
        raise RecipeError(
            f"the objective's weight(batch) gave {found}; it should give one number, 0 or more: "
            "the count of the items that the batch's loss is the mean of"
        )
    return weight


def weigh_batches(
    batches: Sequence[Any], sizes: Sequence[int], counts: Sequence[float], strategy: Strategy
) -> WeightedBatches | None:
    """None if the whole step has a weight of 0. A size of 0 marks a spare batch.

    A micro-batch with a count of 0 never reaches the model, because its loss may be NaN.
    """
    weights = [count if size else 0 for count, size in zip(counts, sizes, strict=True)]
    if not (total := strategy.comm.all_reduce_sum(sum(weights))):
        return None
    usable = {number: batch for number, batch in enumerate(batches) if counts[number]}
    if strategy.comm.world_size == 1:
        return WeightedBatches(usable, [weights[number] for number in usable], total)
    spare = _spare_batch(list(usable.values()), strategy)
    return WeightedBatches({n: usable.get(n, spare) for n in range(len(batches))}, weights, total)


def _spare_batch(usable: list[Any], strategy: Strategy) -> Any:
    """Ranks must call the model equally often. One that has no usable batch borrows one."""
    comm = strategy.comm
    is_needed, lender = comm.all_reduce_max(not usable, comm.rank if usable else -1)
    if is_needed:
        lent = tree.to_device(usable[0], torch.device("cpu")) if comm.rank == lender else None
        borrowed = comm.all_gather(lent)[lender]
    return usable[0] if usable else tree.to_device(borrowed, strategy.device)
