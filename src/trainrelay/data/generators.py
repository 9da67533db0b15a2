"""Seeds the random generators that a data set or its collate function holds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from trainrelay import tree
from trainrelay.reproducibility.generators import (
    Generators,
    comparable_state,
    generators_in,
    get_state,
    is_generator,
    reseed_generators,
    set_state,
)
from trainrelay.reproducibility.object_graph import attributes_of, is_user_code, reachable

Rebuilt = Callable[[], AbstractContextManager[Any]]
"""Gives a second data set of the same recipe, or None."""


class DataGenerators:
    """For a data set with indices, whose generators are all seeded before every batch."""

    def __init__(self, dataset: Any, collate: Any, seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed
        self.of_collate = generators_in({"collate": collate})
        self.of_dataset = self._find()
        self.rewinds = False
        """Whether a second pass over the same epoch must enter it again."""

    def enter_epoch(self, purpose: str, epoch: int, set_epoch: Callable[[], bool]) -> None:
        """`set_epoch` calls the data set's method, and says whether there is one."""
        reseed_generators(self.of_dataset, self.seed, purpose, epoch)
        if set_epoch():
            self.find_more()

    def enter_batch(self, purpose: str, *position: int) -> None:
        reseed_generators(self.of_dataset, self.seed, purpose, *position)
        self.enter_collate(purpose, *position)

    def enter_collate(self, purpose: str, *position: int) -> None:
        reseed_generators(self.of_collate, self.seed, purpose, *position)

    def find_more(self) -> bool:
        """Whether the data set has made a generator under a new name."""
        known, self.of_dataset = self.of_dataset, self._find()
        return bool(self.of_dataset.keys() - known.keys())

    def find_more_of_collate(self) -> bool:
        known, self.of_collate = self.of_collate, generators_in({"collate": self.collate})
        return bool(self.of_collate.keys() - known.keys())

    def _find(self) -> Generators:
        return generators_in({"dataset": self.dataset})


class ReplayedGenerators(DataGenerators):
    """A resume replays the pass, so a stream's generators are seeded only at its start.

    A generator that the user has seeded keeps that seed for the first pass, which may be the
    only one.
    """

    def __init__(self, dataset: Any, collate: Any, seed: int, rebuilt: Rebuilt) -> None:
        super().__init__(dataset, collate, seed)
        self._seeded: dict[str, Any] = {}
        if not self.of_dataset:
            return
        with rebuilt() as second:
            for path, twin in generators_in({"dataset": second}).items():
                own = self.of_dataset.get(path, twin)
                if own is not twin and comparable_state(own) == comparable_state(twin):
                    self._seeded[path] = get_state(own)

    def enter_epoch(self, purpose: str, epoch: int, set_epoch: Callable[[], bool]) -> None:
        self.find_more()
        self.rewinds = bool(self.of_dataset)
        reseed_generators(self.of_dataset, self.seed, purpose, epoch)
        for path in () if epoch else self._seeded.keys() & self.of_dataset.keys():
            set_state(self.of_dataset[path], self._seeded[path])
        set_epoch()

    def enter_batch(self, purpose: str, *position: int) -> None:
        self.enter_collate(purpose, *position)


class SavedGenerators(DataGenerators):
    """A stream with a `state_dict` looks after its own order. Its transforms are seeded."""

    def __init__(self, dataset: Any, collate: Any, seed: int) -> None:
        self._saved: dict[str, bool] = {}
        super().__init__(dataset, collate, seed)

    def enter_epoch(self, purpose: str, epoch: int, set_epoch: Callable[[], bool]) -> None:
        found = self._find()
        reseed_generators(found, self.seed, purpose, epoch)
        before = {path: comparable_state(each) for path, each in found.items()}
        set_epoch()
        # What set_epoch has seeded may decide the order, which a resume must draw again.
        self.of_dataset = {k: v for k, v in found.items() if comparable_state(v) == before[k]}

    def _find(self) -> Generators:
        roots = {"dataset": self.dataset}
        found = generators_in(
            roots, lambda value: is_user_code(value) or not _is_saved_stream(value)
        )
        own = {
            id(attribute)
            for _, value in reachable(roots if found else {})
            if _is_saved_stream(value)
            for attribute in attributes_of(value).values()
        }
        for path in found.keys() - self._saved.keys():
            self._saved[path] = id(found[path]) in own or self._is_saved(found[path])
        return {path: each for path, each in found.items() if not self._saved[path]}

    def _is_saved(self, generator: Any) -> bool:
        kept, before = get_state(generator), self._state()
        reseed_generators({"": generator}, self.seed, "is it saved")
        after = self._state()
        set_state(generator, kept)
        return before != after

    def _state(self) -> list[Any]:
        try:
            state = self.dataset.state_dict()
        except Exception:  # A stream need have no state before its first batch.
            return []
        return [
            comparable_state(leaf) if is_generator(leaf) else repr(_listed(leaf))
            for _, leaf in tree.leaves(state)
        ]


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_saved_stream(value: Any) -> bool:
    kind = type(value)
    is_stream = hasattr(kind, "__iter__") and not issubclass(kind, nn.Module)
    return is_stream and hasattr(kind, "state_dict")
