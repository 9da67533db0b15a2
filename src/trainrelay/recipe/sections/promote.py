"""When a version takes the alias."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import (
    AS_TEXT,
    NO_BOOLEAN,
    ONE_OR_MANY,
    UNIQUE,
    Alias,
    Name,
    NonNegative,
    Positive,
)

# What `promote.require` may bound besides the objective's metrics.
FILE_FIGURES = {"latency_ms", "size_mb"}
# A model that generates is scored on texts, and not by the objective. The first figure decides.
BITS_PER_BYTE = "bits_per_byte"
TEXT_FIGURES = (BITS_PER_BYTE, "loss", "accuracy")
# What `promote.slices.by` may name besides the fields of a raw row.
CLASS = "class"

_FieldName = Annotated[str, AS_TEXT, Field(min_length=1)]
_ONLY_BY = BeforeValidator(lambda value: {"by": value} if isinstance(value, str | list) else value)


class BoundsConfig(Section):
    min: Annotated[float, NO_BOOLEAN] | None = None
    max: Annotated[float, NO_BOOLEAN] | None = None


class SlicesConfig(Section):
    by: Annotated[list[_FieldName], Field(min_length=1), ONE_OR_MANY, UNIQUE] = option(
        [CLASS], "class, or fields of the data set's raw rows."
    )
    max_drop: NonNegative = option(0.05, "In the monitored metric's units.")
    min_rows: Positive = option(30, "A smaller slice is not judged.")


class PromoteConfig(Section):
    model: Name | None = option(None, "The registered model; by default `name`.")
    alias: Alias = "champion"
    require: dict[str, BoundsConfig] = option({}, "Metrics, latency_ms and size_mb.")
    min_gain: Annotated[float, NO_BOOLEAN] = option(0, "Negative: accept a drop of this size.")
    confidence: Annotated[float, NO_BOOLEAN, Field(ge=0.5, lt=1)] | None = option(
        None, "The gain must exceed min_gain with this one-sided confidence."
    )
    slices: Annotated[SlicesConfig | None, _ONLY_BY] = None
    group_by: _FieldName | None = option(None, "Rows that share this field are not independent.")
    approval: bool = option(False, "Wait for a yes in Prefect's UI.")

    @model_validator(mode="after")
    def _has_floor(self) -> Self:
        """Which metric is monitored may take the objective to say. `missing_floor` checks that."""
        if self.min_gain < 0 and not self.require.keys() - FILE_FIGURES:
            raise ValueError(_needs_floor("a require on the monitored metric"))
        return self

    @property
    def resamples(self) -> bool:
        """Whether a key asks for an interval, which is then worked out even if it is costly."""
        return bool(self.confidence or self.slices or self.group_by)

    def missing_floor(self, metric: str, mode: str) -> str | None:
        """What is wrong, if a negative `min_gain` could lower the monitored metric without end."""
        side = "min" if mode == "max" else "max"
        if self.min_gain < 0 and getattr(self.require.get(metric), side, None) is None:
            return _needs_floor(f"require: {{{metric}: {{{side}: ...}}}}")
        return None


def _needs_floor(floor: str) -> str:
    return f"needs {floor}, since a negative min_gain can lower the champion a little every night"
