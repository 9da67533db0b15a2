"""The random number generators that the user's objects hold."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from trainrelay.reproducibility.object_graph import reachable
from trainrelay.reproducibility.seeding import seed_for

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# `reseed` has seeded these, and a seed of their own would change what they give.
GLOBAL_GENERATORS = (
    vars(random)["_inst"],
    vars(np.random.mtrand)["_rand"],
    torch.default_generator,
)

Generators = dict[str, Any]
"""By the path that leads to each."""


def is_generator(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom)


def generators_in(
    roots: Mapping[str, Any], enters: Callable[[Any], bool] = lambda _: True
) -> Generators:
    found = reachable(roots, lambda value: not is_generator(value) and enters(value))
    return {
        path: value
        for path, value in found
        if is_generator(value) and not any(value is each for each in GLOBAL_GENERATORS)
    }


def reseed_generators(generators: Generators, seed: int, purpose: str, *position: int) -> None:
    """In place, since the user's code may hold a generator under several names."""
    for path, generator in generators.items():
        number = seed_for(seed, purpose, path, *position)
        if isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(number).state)
        elif isinstance(generator, np.random.RandomState):
            kind = type(generator._bit_generator)
            generator.set_state(np.random.RandomState(kind(number)).get_state(legacy=False))
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        else:
            generator.seed(number)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def snapshot_generators(generators: Iterable[Any]) -> Callable[[], None]:
    """Returns a function that puts them back into their present state."""
    states = [(each, get_state(each)) for each in generators]

    def rewind() -> None:
        for generator, state in states:
            set_state(generator, state)

    return rewind


def comparable_state(generator: Any) -> Any:
    """Its state, in a form that `==` compares."""
    return _plain(get_state(generator))


class HeldGenerators:
    """The generators of the model, the objective and the hooks, which a checkpoint saves.

    The data's are reseeded instead. These live in the training process, so the user's seed stays.
    """

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._found = {
            f"{path} {type(each).__name__}": (each, comparable_state(each))
            for path, each in generators_in(holders).items()
        }

    def moved(self) -> dict[str, Any]:
        """The states of those that have been drawn from. An unused one may have no seed."""
        return {
            name: each.get_state() if isinstance(each, torch.Generator) else comparable_state(each)
            for name, (each, first) in self._found.items()
            if comparable_state(each) != first
        }

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, (generator, _) in self._found.items():
            if name in states:
                set_state(generator, states[name])


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
