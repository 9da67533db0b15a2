"""Builds one of the data sets, and notes whether that drew random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.generators import (
    GLOBAL_GENERATORS,
    comparable_state,
    generators_in,
    snapshot_generators,
)
from trainrelay.reproducibility.object_graph import reachable
from trainrelay.reproducibility.preserve import preserved_data, snapshot_data
from trainrelay.reproducibility.seeding import reseed
from trainrelay.reproducibility.threads import one_thread
from trainrelay.runs.processor_package import with_processor

_CACHED = type(cache(len))


class BuiltData(NamedTuple):
    dataset: Any
    is_drawn: bool
    """Whether building it drew from a global generator, or from one of its module."""


def build_dataset(builder: Builder, key: str) -> Any:
    if getattr(builder.recipe.data, key) is None:
        return None
    is_alone = key != "train" and builder.recipe.data.train and "train" not in builder.datasets
    built = _as_in_training(builder, key) if is_alone else _build(builder, key)
    builder.datasets[key] = built
    return built.dataset


@contextmanager
def rebuilt(builder: Builder, key: str, seed_of: str | None = None) -> Iterator[Any]:
    """A second `data.KEY`, under its own seed or another key's. It leaves the first as it was."""
    target = _imported(builder, "data", key)
    with preserved_data(builder.datasets[key].dataset, target):
        rewind = snapshot_generators(generators_in({"": target}).values())
        with one_thread():
            dataset = _build(builder, key, seed_of).dataset
        rewind()
        yield dataset


def _build(builder: Builder, key: str, seed_of: str | None = None) -> BuiltData:
    child.heartbeat()
    builder = with_processor(builder, key)
    reseed(builder.recipe.seed, f"build data {seed_of or key}")
    held = generators_in({"": _imported(builder, "data", key)})
    generators = [*GLOBAL_GENERATORS, *held.values()]
    before = [*map(comparable_state, generators)]
    dataset = builder.build("data", key)
    return BuiltData(dataset, [*map(comparable_state, generators)] != before)


def _as_in_training(builder: Builder, key: str) -> BuiltData:
    """Builds a held-out set for the gate and promotion, which have no use for `data.train`.

    A split that is made once, at import or behind a cache, was drawn under the seed of whatever
    training built first. Under another, it would put training rows into validation.
    """
    train, before = ("data", "train"), [("model",), ("objective",)]
    is_loop = builder.recipe.trains and not builder.recipe.train.function
    for path in [train, *before] if is_loop else [*before, train]:
        reseed(builder.recipe.seed, " ".join(("build", *path)))
        imported = _imported(builder, *path)
        if path == train:
            target, rewind = imported, snapshot_generators(GLOBAL_GENERATORS)
    restore = snapshot_data(target)
    first = _build(builder, key)
    if not (first.is_drawn and builder.recipe.trains) or _draws_again(builder, key):
        return first
    restore()
    for _, value in reachable({"": target}):
        if type(value) is _CACHED:
            value.cache_clear()
    for_training = with_processor(builder, "train")
    rewind()
    for_training.build(*train)
    return _build(builder, key)


def _draws_again(builder: Builder, key: str) -> bool:
    with preserved_data(_imported(builder, "data", key)):
        return _build(builder, key).is_drawn


def _imported(builder: Builder, *path: str) -> Any:
    code: Any = builder.recipe
    for name in path:
        code = getattr(code, name)
    kind = "target" if code.target else "ref"
    return builder.import_object(getattr(code, kind), (*path, kind))
