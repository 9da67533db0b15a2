"""A resume must find the data that the run has trained on so far."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from trainrelay.data.loading import SeededSamples
from trainrelay.errors import RecipeError
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.seeding import seed_for
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.digests import Sketch, sketch
from trainrelay.training.weighting import is_zoos

SAMPLES = 16


def describe(builder: Builder, key: str) -> dict[str, Any]:
    """The `fingerprint` of `data.KEY`, and sketches of a few of its `samples` by their index."""
    with probe.readable(builder, key) as samples:
        if samples is None:
            return {}
        found = () if _vouches(samples) else probe.aside(lambda: _sketches(samples), builder)
        return {"fingerprint": samples.fingerprint(), "samples": dict(found)}


def refuse_changed(builder: Builder, key: str, then: dict[str, Any], now: dict[str, Any]) -> None:
    if not (then and now):
        return
    change = f"it had {then['fingerprint']}, and now has {now['fingerprint']}"
    if then["fingerprint"] == now["fingerprint"]:
        changed = _differing(then, now)
        # A sample that differs at each read has randomness that no seed reaches.
        changed -= _differing(describe(builder, key), now) if changed else set()
        if not changed:
            return
        change = (
            f"{len(changed)} of the {len(now['samples'])} samples that are compared differ, "
            f"first the one at index {min(map(int, changed))}"
        )
    raise RecipeError(
        f"data.{key} has changed since the checkpoint: {change}. Restore the data and the code "
        "that reads it, or start a new run. To pin a run's files, use data.prepare"
    )


def _differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    ours, theirs = one.get("samples", {}), other["samples"]
    shared = ours.keys() & theirs.keys()
    return {index for index in shared if not Sketch(*ours[index]).matches(Sketch(*theirs[index]))}


def _vouches(samples: SeededSamples) -> bool:
    """Whether a `fingerprint` of the user's stands for all of it. The zoo's covers only names."""
    wrappers = Subset, ConcatDataset, ChainDataset
    inner = [each for each in samples.layers if not isinstance(each, wrappers)]
    return any(
        all(hasattr(each, "fingerprint") and not is_zoos(each.fingerprint) for each in layers)
        for layers in ([samples.dataset], inner)
    )


def _sketches(samples: SeededSamples) -> Iterator[tuple[str, Sketch]]:
    if samples.is_stream:
        for index, sample in enumerate(islice(probe.stream(samples), SAMPLES)):
            yield str(index), sketch(sample)
        return
    for index in _chosen(samples.length or 0, samples.seed):
        with suppress(Exception):  # It is for training to report, if it ever needs this one.
            yield str(index), sketch(probe.read(samples, index, index))


def _chosen(length: int, seed: int) -> list[int]:
    """One from each of as many equal stretches, so that a replaced part is found too."""
    generator = np.random.RandomState(seed_for(seed, "probe", "numpy"))
    edges = sorted({length * number // SAMPLES for number in range(SAMPLES + 1)})
    return [int(generator.randint(*edges[n : n + 2])) for n in range(len(edges) - 1)]
