"""Which ONNX file ships in place of the full-precision one."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import Amount, Count, NonNegative


class OptimizeConfig(Section):
    goal: Literal["latency", "size"] = "latency"
    max_drop: NonNegative = option(0.005, "In the monitored metric's units.")
    max_changed: Annotated[NonNegative, Field(le=1)] | None = option(
        None, "The share of answers that may change."
    )
    trials: Count = option(6, "Files to try with some layers left in full precision.")
    max_seconds: Amount | None = option(None, "By default, 6 times what the export took so far.")


def _short_form(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return {"goal": value} if isinstance(value, str) else value


Optimize = Annotated[OptimizeConfig | None, BeforeValidator(_short_form)]
