"""Which ONNX file ships in place of the full-precision one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import Count, NonNegative


class OptimizeConfig(Section):
    goal: Literal["latency", "size"] = "latency"
    max_drop: NonNegative = option(0.005, "In the monitored metric's units.")
    trials: Count = option(6, "Files to try with some layers left in full precision.")


def _short_form(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return {"goal": value} if isinstance(value, str) else value


Optimize = Annotated[OptimizeConfig | None, BeforeValidator(_short_form)]
