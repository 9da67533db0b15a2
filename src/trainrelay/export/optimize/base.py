"""What the search needs to know of a model, so that it serves classifiers and generators alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from trainrelay.export.errors import CannotShip
from trainrelay.export.formats.base import Runner

Feed = dict[str, NDArray[Any]]


class OutOfTime(CannotShip):
    """A candidate's runner raises this once the search has used up its time."""


class OutputError(NamedTuple):
    """Root mean squares, over the values of one output."""

    error: float
    size: float


@dataclass
class Measurement:
    metrics: dict[str, float]
    drop: float
    """Above 0 is worse, whether the best value of the metric is its min or its max."""
    changed_answers: float
    find_interval: Callable[[], list[float] | None]
    """Gives the paired 95% interval of the drop. It is called for the winner only."""
    problem: str | None = None
    """What else it loses too much of."""
    errors: Sequence[OutputError] = ()


class Validator(Protocol):
    """Its methods raise `CannotShip` where a candidate fails, or gives outputs of another kind."""

    metric: str
    full: Runner
    full_metrics: Mapping[str, float]
    """Those of the full-precision file. They may lack `metric`."""
    input_names: Sequence[str]
    batched: bool

    def measure(self, candidate: Runner, alone: bool = False) -> Measurement:
        """On the validation batches, or with `alone` on one row at a time."""

    def timed_call(self, runner: Runner) -> Callable[[], object]: ...

    def check_sizes(self, candidate: Runner, measured: Measurement) -> None: ...


class Calibration(Protocol):
    @property
    def are_training_rows(self) -> bool: ...

    @property
    def feeds(self) -> list[Feed]:
        """The batches from which the ranges of activations are learnt."""

    @property
    def probe(self) -> Feed:
        """One small batch, on which each layer's error is measured."""
