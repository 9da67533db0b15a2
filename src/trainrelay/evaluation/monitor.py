"""Chooses the metric that ranks checkpoints, and keeps the best values so far."""

import math
from collections.abc import Mapping
from typing import Any

from trainrelay.errors import suggestion
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.reader import KeyPath


def resolve_monitor(builder: Builder, objective: Any) -> dict[str, str] | None:
    """The `metric` and `mode`, or None without validation data."""
    settings = builder.recipe.monitor
    if builder.recipe.data.val is None:
        return None
    names = list(objective.metrics())
    if not names:
        raise builder.error(("objective",), " has no metrics to validate with")
    metric = settings.metric or names[0]
    if mode := settings.mode or best_mode(objective, metric):
        return {"metric": metric, "mode": mode}
    if metric not in names:
        hint = suggestion(metric, names)
        raise builder.error(("monitor", "metric"), f": the objective has no {metric}{hint}")
    raise builder.error(("monitor", "mode"), f" is needed: is the best {metric} its min or max?")


def best_mode(objective: Any, metric: str) -> str | None:
    higher = getattr(objective.metrics().get(metric), "higher_is_better", None)
    if higher is None and metric == "loss":
        return "min"
    return None if higher is None else "max" if higher else "min"


def get_metric(builder: Builder, metrics: Mapping[str, float], name: str, path: KeyPath) -> float:
    if name not in metrics:
        raise builder.error(path, f": the objective has no {name}{suggestion(name, metrics)}")
    return metrics[name]


class Ranking:
    """The best validations of a stage. Ties go to the earlier step."""

    def __init__(self, mode: str, places: int) -> None:
        self.sign, self.places = (1 if mode == "min" else -1), max(1, places)
        self.top: list[tuple[float, int]] = []
        """Values and their steps, best first."""
        self.stale = 0
        """Validations since the best."""
        self.inherited: float | None = None
        """The best value of a job that this one has taken over. Patience counts against it too."""

    @property
    def best(self) -> int | None:
        return self.top[0][1] if self.top else None

    def add(self, value: float, step: int) -> None:
        if math.isfinite(value):
            entries = sorted([*self.top, (value, step)], key=lambda e: (self.sign * e[0], e[1]))
            self.top = entries[: self.places]
        beats = self.inherited is None or self.sign * value < self.sign * self.inherited
        self.stale = 0 if self.best == step and beats else self.stale + 1

    def __contains__(self, step: int) -> bool:
        return any(step == each for _, each in self.top)

    def state_dict(self) -> dict[str, Any]:
        return {"top": self.top, "stale": self.stale, "inherited": self.inherited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.top, self.stale, self.inherited = state["top"], state["stale"], state["inherited"]
