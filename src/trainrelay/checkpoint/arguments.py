"""Checks what the user's own loop passes to a checkpointer."""

import operator
from collections.abc import Mapping
from typing import Any, SupportsFloat

import pydantic
import torch

from trainrelay.checkpoint.metric_names import is_loss
from trainrelay.errors import UsageError
from trainrelay.recipe.schema import KeepConfig

# MLflow holds a step in 64 bits, and a stage adds the steps of those before it.
_STEP_LIMIT = 10**18


def parse_step(step: Any) -> int:
    if not hasattr(step, "__index__"):
        raise UsageError(f"a step is a whole number, not {step!r:.80}")
    if not 0 <= (number := operator.index(step)) < _STEP_LIMIT:
        raise UsageError("a step is a whole number from 0 on, of up to 18 digits")
    return number


def parse_metrics(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    values = {}
    for name, value in (metrics or {}).items():
        try:
            values[str(name)] = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UsageError(f"the metric {name} is not one number: {error}") from None
    return values


def parse_monitor(metric: str | None, mode: str | None) -> dict[str, str] | None:
    if mode not in ("min", "max", None):
        raise UsageError(f"mode should be min or max, not {mode!r}")
    if not metric:
        return None
    if not isinstance(metric, str):
        raise UsageError(f"monitor should be the name of one metric, not {metric!r}")
    if mode is None and not is_loss(metric):
        raise UsageError(
            f'monitor="{metric}" needs a mode: pass mode="max" if a higher {metric} is better, '
            'or mode="min" if a lower one is'
        )
    return {"metric": metric, "mode": mode or "min"}


def parse_keep(keep: Mapping[str, int]) -> KeepConfig:
    try:
        return KeepConfig.model_validate(keep)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("keep", *problem["loc"])))
        raise UsageError(f"{where}: {problem['msg']}; keep takes last, best and every") from None
