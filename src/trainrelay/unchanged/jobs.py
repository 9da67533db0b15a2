"""The digests of data sets, which are taken in child processes."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from trainrelay.data.datasets import build_dataset
from trainrelay.data.loading import SeededSamples
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.threads import one_thread
from trainrelay.runs.context import RunContext
from trainrelay.store.base import Run, key_of
from trainrelay.unchanged.digests import data_key, note_digests


def digest_data(context: RunContext, wanted: Sequence[tuple[int, str]]) -> dict[str, str | None]:
    """Build the data sets with these stages and keys, as training does."""
    builders = {index: context.builder(context.loaded.stages[index]) for index, _ in wanted}
    digests = {}
    for index, key in wanted:
        with one_thread():
            dataset = build_dataset(builders[index], key)
        digests[data_key(index, key)] = _digest(dataset)
    return digests


def note_built_data(run: Run, builder: Builder, described: dict[str, dict[str, Any]]) -> None:
    """Training has built these and asked for their fingerprints, so noting them costs nothing."""
    digests = {}
    for key, built in builder.datasets.items():
        fingerprint = described[key].get("fingerprint")
        digest = _digest(built.dataset, fingerprint) if fingerprint else None
        digests[data_key(builder.stage.index, key)] = digest
    note_digests(run, digests)


def _digest(dataset: Any, fingerprint: str | None = None) -> str | None:
    """None unless a `fingerprint` stands for every row. A subset counts with its indices."""
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    parts, subsets = [dataset], []
    while parts:
        if hasattr(part := parts.pop(), "fingerprint"):
            continue
        if isinstance(part, Subset):
            parts.append(part.dataset)
            subsets.append(part)
        elif isinstance(part, ConcatDataset | ChainDataset):
            parts += part.datasets
        else:
            return None
    fingerprint = fingerprint or SeededSamples(dataset, list, 0, "probe").fingerprint()
    indices = [list(map(int, each.indices)) for each in subsets]
    is_unknown = "fingerprint None" in fingerprint.split(", ")
    return None if is_unknown else key_of(str([fingerprint, indices]))[:16]
