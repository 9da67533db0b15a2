"""When a version takes the alias."""

from typing import Annotated

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import NO_BOOLEAN, Alias, Name, NonNegative

# What `promote.require` may bound besides the objective's metrics.
FILE_FIGURES = {"latency_ms", "size_mb"}


class BoundsConfig(Section):
    min: Annotated[float, NO_BOOLEAN] | None = None
    max: Annotated[float, NO_BOOLEAN] | None = None


class PromoteConfig(Section):
    model: Name | None = option(None, "The registered model; by default `name`.")
    alias: Alias = "champion"
    require: dict[str, BoundsConfig] = option({}, "Metrics, latency_ms and size_mb.")
    min_gain: NonNegative = 0
    approval: bool = option(False, "Wait for a yes in Prefect's UI.")
