"""A resume must find the data that the run has trained on so far."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from trainrelay.data.loading import SeededSamples
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import RecipeError
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.seeding import seed_for
from trainrelay.training.loss_weights import is_from_zoo
from trainrelay.training.preflight import probe
from trainrelay.training.preflight.probe import SampleSummary, summarize_sample

SAMPLES = 16


class DataFingerprints:
    """Each data set's length and `fingerprint()`, which all ranks and attempts must share."""

    def __init__(self, fingerprints: dict[str, str], comm: Communicator) -> None:
        self.fingerprints = fingerprints
        for key, first in comm.broadcast(fingerprints).items():
            if fingerprints[key] != first:
                raise RecipeError(
                    f"{key} differs between the processes: rank 0 has {first}, and rank "
                    f"{comm.rank} has {fingerprints[key]}. Each must see the same, whole data set"
                )

    def state_dict(self) -> dict[str, str]:
        return self.fingerprints

    def load_state_dict(self, state: dict[str, str]) -> None:
        for key, now in self.fingerprints.items():
            if not _is_same(state[key], now):
                raise RecipeError(
                    f"{key} has changed since the checkpoint: it had {state[key]}, and now has "
                    f"{now}. Restore the data, or start a new run. To pin a run's files, "
                    "use data.prepare"
                )


def describe(builder: Builder, key: str) -> dict[str, Any]:
    """The `fingerprint` of `data.KEY`, and summaries of a few of its `samples` by their index."""
    with probe.open_samples(builder, key) as samples:
        if samples is None:
            return {}
        skips = _has_own_fingerprint(samples)
        found = () if skips else probe.in_worker(lambda: _summaries(samples), builder)
        return {"fingerprint": samples.fingerprint(), "samples": dict(found)}


def refuse_changed(builder: Builder, key: str, then: dict[str, Any], now: dict[str, Any]) -> None:
    if not (then and now):
        return
    change = f"it had {then['fingerprint']}, and now has {now['fingerprint']}"
    if _is_same(then["fingerprint"], now["fingerprint"]):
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


def _is_same(then: str, now: str) -> bool:
    """A data set may gain a `fingerprint` during a run. Its length must still be the same."""
    return then in (now, now.partition(", fingerprint ")[0])


def _differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    ours, theirs = one.get("samples", {}), other["samples"]
    shared = ours.keys() & theirs.keys()
    pairs = {at: (SampleSummary(*ours[at]), SampleSummary(*theirs[at])) for at in shared}
    return {index for index, (then, now) in pairs.items() if not then.matches(now)}


def _has_own_fingerprint(samples: SeededSamples) -> bool:
    """Whether a `fingerprint` of the user's stands for all of it. The zoo's covers only names."""
    wrappers = Subset, ConcatDataset, ChainDataset
    inner = [each for each in samples.layers if not isinstance(each, wrappers)]
    return any(
        all(hasattr(each, "fingerprint") and not is_from_zoo(each.fingerprint) for each in layers)
        for layers in ([samples.dataset], inner)
    )


def _summaries(samples: SeededSamples) -> Iterator[tuple[str, SampleSummary]]:
    if samples.is_stream:
        for index, sample in enumerate(islice(probe.read_stream(samples), SAMPLES)):
            yield str(index), summarize_sample(sample)
        return
    for index in _choose_indices(samples.length or 0, samples.seed):
        with suppress(Exception):  # It is for training to report, if it ever needs this one.
            yield str(index), summarize_sample(probe.read_sample(samples, index, index))


def _choose_indices(length: int, seed: int) -> list[int]:
    """One index from each of `SAMPLES` equal stretches, so that a replaced part is found too."""
    generator = np.random.RandomState(seed_for(seed, "probe", "numpy"))
    edges = sorted({length * number // SAMPLES for number in range(SAMPLES + 1)})
    return [int(generator.randint(*edges[n : n + 2])) for n in range(len(edges) - 1)]
