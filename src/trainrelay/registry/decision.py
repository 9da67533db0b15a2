"""Whether a challenger replaces the champion, as a pure function of their figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainrelay.artifact.schema import Metrics
from trainrelay.recipe.sections.promote import FILE_FIGURES, PromoteConfig
from trainrelay.registry.interface import breaking_changes
from trainrelay.registry.request import Approval

# 0.98 - 0.97 is a hair under 0.01, and metrics often arrive as float32.
_ROUNDING = 1.2e-7
_OTHER_FIGURES = 40
_WAITS, _CANCELLED = "it waits for approval", "the request for approval was cancelled"


@dataclass
class ScoredVersion:
    version: int
    metadata: Mapping[str, Any] = field(default_factory=dict)
    figures: Metrics = field(default_factory=dict)
    """Its metrics on the present validation data, latency and size. None is not finite."""
    unscored: str | None = None
    """Why it has no figures."""
    data_change: str | None = None
    """Of a champion: why the same rows now give other tensors than they gave it."""
    challenger_figures: Metrics | None = None
    """Of a champion that takes only some inputs: the challenger's figures on those."""


@dataclass(frozen=True)
class Decision:
    promoted: bool
    reason: str
    details: dict[str, Any] = field(default_factory=dict)
    """The settings and figures behind it, as JSON data."""

    @property
    def awaits_approval(self) -> bool:
        return not self.promoted and self.details.get("approval") == "awaited"


def with_approval(decision: Decision, champion: int | None, answer: Approval | None) -> Decision:
    """`decision` under `promote.approval`. A yes counts only against the champion it was for."""
    if not decision.promoted:
        return decision
    if answer is None or (answer.granted and answer.champion != champion):
        state, reason = "awaited", f"{decision.reason}, but {_WAITS}"
    else:
        state = "granted" if answer.granted else "refused"
        reason = f"{decision.reason}, {'and' if answer.granted else 'but'} approval was {state}"
        reason += f": {answer.note}" if answer.note else ""
    return Decision(state == "granted", reason, {**decision.details, "approval": state})


def as_cancelled(text: str) -> str:
    """`text`, which holds a reason, once nobody waits for the answer any more."""
    return text.replace(_WAITS, _CANCELLED)


def against_former(decision: Decision, alias: str, former: int | None) -> Decision:
    """`decision`, where no version has the alias and `former` was the one to beat."""
    reason = f"{decision.reason}. There is no {alias} now, and version {former} was one before"
    reason += "" if decision.promoted else "; `trainrelay rollback` restores it"
    return Decision(decision.promoted, reason, {**decision.details, "champion": former})


def decide(
    challenger: ScoredVersion,
    champion: ScoredVersion | None,
    monitor: Mapping[str, str] | None,
    settings: PromoteConfig,
) -> Decision:
    needed = [monitor["metric"], *settings.require, *sorted(FILE_FIGURES)] if monitor else []

    def figures(found: Metrics) -> Metrics:
        # A tag is small, and an objective may have a metric for each of a thousand classes.
        names = [*needed, *list(found)[:_OTHER_FIGURES]]
        return {name: found[name] for name in names if name in found}

    details = {
        "monitor": monitor and dict(monitor),
        "require": {name: b.model_dump(exclude_none=True) for name, b in settings.require.items()},
        "min_gain": settings.min_gain,
        "figures": figures(challenger.figures),
        "champion_figures": figures(champion.figures) if champion else {},
    }
    if champion and champion.challenger_figures is not None:
        details["compared_figures"] = figures(champion.challenger_figures)
    accept, decline = (partial(Decision, verdict, details=details) for verdict in (True, False))

    if monitor is None:
        return decline("there is no data.val to score it on")
    if challenger.unscored:
        return decline(f"it cannot be scored: {challenger.unscored}")
    name = monitor["metric"]
    if (value := challenger.figures.get(name)) is None:
        return decline(f"its {name} is not a finite number")
    if unmet := list(_unmet_bounds(challenger.figures, settings)):
        return decline("; ".join(unmet))
    if champion is None:
        return accept(f"{name} {value:.4g}, and there was no {settings.alias} yet")
    to_beat = f"version {champion.version}"
    changed = breaking_changes(challenger.metadata, champion.metadata) if champion.metadata else []
    if change := "; ".join(changed) or champion.data_change:
        return decline(f"callers of {to_beat} would break: {change}")
    if (other := champion.figures.get(name)) is None:
        why = champion.unscored or f"its {name} is not a finite number"
        return decline(f"{to_beat} cannot be scored: {why}")
    if champion.challenger_figures is not None:
        value, name = champion.challenger_figures.get(name), f"on inputs that both take, {name}"
        if value is None:
            return decline(f"{name} is not a finite number")
    gain = value - other if monitor["mode"] == "max" else other - value
    noise = _ROUNDING * max(abs(value), abs(other))
    if abs(gain) <= noise:
        return decline(f"{name} {value:.4g} ties with {to_beat}'s {other:.4g}")
    ours, theirs = _distinguish(value, other)
    if gain < 0:
        return decline(f"{name} {ours} is worse than {to_beat}'s {theirs}")
    if gain < settings.min_gain - noise:
        margin = f"by less than min_gain {settings.min_gain:g}"
        return decline(f"{name} {ours} beats {to_beat}'s {theirs} {margin}")
    return accept(f"{name} {ours} beats {to_beat}'s {theirs}")


def _unmet_bounds(figures: Metrics, settings: PromoteConfig) -> Iterator[str]:
    for name, bounds in settings.require.items():
        if (value := figures.get(name)) is None:
            yield f"{name} is required, but has no finite value"
        elif bounds.min is not None and value < bounds.min - _ROUNDING * abs(bounds.min):
            yield "{} {} is below the required {}".format(name, *_distinguish(value, bounds.min))
        elif bounds.max is not None and value > bounds.max + _ROUNDING * abs(bounds.max):
            yield "{} {} is above the allowed {}".format(name, *_distinguish(value, bounds.max))


def _distinguish(one: float, other: float) -> tuple[str, str]:
    """Both, with as many digits as it takes to see that they differ."""
    digits = next((n for n in range(4, 18) if f"{one:.{n}g}" != f"{other:.{n}g}"), 4)
    return f"{one:.{digits}g}", f"{other:.{digits}g}"
