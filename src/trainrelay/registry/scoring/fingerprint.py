"""Sums up the first rows of a validation set, as the model and the objective get them."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from trainrelay import tree
from trainrelay.build import build_objective, build_validation_data
from trainrelay.errors import Damaged
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.schema import Recipe
from trainrelay.registry.scoring.same_rows import Fingerprint, Label, Table
from trainrelay.reproducibility.seeding import reseed
from trainrelay.runs.context import RunContext
from trainrelay.store.base import key_of

# Rows are read until they hold this many values, which is about a hundred photos.
_MOST_VALUES = 16_000_000
_FEWEST_ROWS, _MOST_ROWS = 32, 2048
_CELLS = 32
_MOST_LABELS = 8
_RECORD, _STORED_ROWS = "val_sketch", 256


def take_fingerprint(builder: Builder) -> Fingerprint:
    """`builder` has built the model, if its objective needs one."""
    # One seed for every run, or a random transform would give each night other tensors.
    own = with_recipe(builder, builder.recipe.model_copy(update={"seed": 0}))
    data, objective = build_validation_data(own), build_objective(own, torch.device("cpu"))
    data.batch_size = 1
    summaries, cells, labels, total = [], [], [], 0
    for number, samples in enumerate(child.with_heartbeats(data.groups())):
        reseed(0, "sketch", number)
        batch = data.samples.collate(samples)
        others = dict(tree.leaves(batch))
        inputs = tree.tensors(objective.inputs(batch))
        values = [_values(each) for each in inputs]
        if number == 0:
            widths = [min(_CELLS, each.size) for each in values]
        summaries.append([figure for each in values for figure in _summary(each)])
        cells.append([x for each, n in zip(values, widths, strict=True) for x in _cells(each, n)])
        labels.append(_labels(others, inputs))
        total += sum(each.size for each in values)
        if number + 1 >= (_MOST_ROWS if total < _MOST_VALUES else _FEWEST_ROWS):
            break
    places = [place for place in labels[0] if all(place in row for row in labels)][:_MOST_LABELS]
    columns = {place: [row[place] for row in labels] for place in places}
    return Fingerprint(summaries, columns, data.samples.length, cells)


def store_fingerprint(context: RunContext, fingerprint: Fingerprint) -> None:
    """Keep it among the run's files, for the night on which the run's version is the champion."""
    labels = {place: values[:_STORED_ROWS] for place, values in fingerprint.labels.items()}
    stored = {"summaries": fingerprint.summaries[:_STORED_ROWS], "labels": labels}
    with suppress(Damaged):
        context.store_once(_RECORD, lambda: stored | {"length": fingerprint.length})


def stored_fingerprint(context: RunContext) -> Fingerprint | None:
    with suppress(Damaged):
        return Fingerprint(**stored) if (stored := context.stored(_RECORD)) else None
    return None


def metric_inputs(builder: Builder, outputs: Any, batch: Any) -> list[float]:
    """A number for what the objective hands to each metric but the losses. It ignores scale."""
    objective = build_objective(builder, torch.device("cpu"))
    metrics, seen = copy.deepcopy(objective.metrics()), []

    def update(name: str, /, *args: Any, **kwargs: Any) -> None:
        values = np.concatenate([[], *map(_values, tree.tensors((args, kwargs)))])
        if "loss" not in name:
            seen.append(_projection(values) / (float(np.linalg.norm(values)) or 1))

    for name, metric in metrics.items():
        metric.update = metric.forward = partial(update, name)
    reseed(0, "sketch")
    objective.score(metrics, *tree.map_tensors(torch.clone, (outputs, batch)))
    return seen


def with_recipe(builder: Builder, recipe: Recipe) -> Builder:
    other = copy.copy(builder)
    other.stage, other.recipe = replace(builder.stage, recipe=recipe), recipe
    return other


def _values(tensor: torch.Tensor) -> Table:
    values: Table = tensor.detach().to_dense().double().flatten().numpy()
    # Any finite stand-ins will do, as long as they do not drown the other values.
    return np.nan_to_num(values, nan=-0.731, posinf=73.1, neginf=-73.1)


def _summary(values: Table) -> list[float]:
    norm = np.sqrt(np.square(values).sum())
    return [_projection(values), float(values.sum()), float(norm), float(values.size)]


def _projection(values: Table) -> float:
    return float((values * _weights(values.size)).sum())


@lru_cache(maxsize=8)
def _weights(count: int) -> Table:
    # Unlike a Generator's, RandomState's numbers are the same in every NumPy release.
    return np.random.RandomState(0).standard_normal(count)


def _cells(values: Table, count: int) -> list[float]:
    if not values.size:
        return [0.0] * count
    return list(values[np.linspace(0, values.size - 1, count).round().astype(int)])


def _labels(leaves: dict[tree.KeyPath, Any], inputs: list[torch.Tensor]) -> dict[str, Label]:
    found: dict[str, Label] = {}
    for path, leaf in leaves.items():
        place = ".".join(map(str, path))
        if isinstance(leaf, float):
            leaf = torch.tensor(leaf)
        if isinstance(leaf, str | int):
            found[place] = key_of(str(leaf))[:8]
        elif isinstance(leaf, torch.Tensor) and not any(leaf is each for each in inputs):
            is_class = leaf.numel() == 1 and not leaf.is_floating_point()
            found[place] = key_of(str(leaf.item()))[:8] if is_class else _projection(_values(leaf))
    return found
