"""Whether a challenger replaces the champion, as a pure function of their figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainrelay.artifact.schema import Metrics
from trainrelay.evaluation.comparison.result import Comparison, Slice
from trainrelay.recipe.sections.promote import FILE_FIGURES, PromoteConfig
from trainrelay.registry.interface import breaking_changes
from trainrelay.registry.request import Approval

# 0.98 - 0.97 is a hair under 0.01, and metrics often arrive as float32.
_ROUNDING = 1.2e-7
_OTHER_FIGURES = 40
_SLICES_IN_REASON = 3
_SUMMARY = ("gain", "gain_interval", "rows")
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
    """Of a champion: why the rows that it took now give other tensors, or no longer fit."""
    challenger_figures: Metrics | None = None
    """Of a champion that takes only some inputs: the challenger's figures on those."""
    comparison: Comparison | None = None
    """Of a champion: how the challenger differs from it, row for row."""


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


def comparison_of(details: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a decision's details that compares the versions row for row."""
    keys = (*_SUMMARY, "monitor", *Comparison.KEYS)
    return {key: details[key] for key in keys if key in details}


def summary_of(details: Mapping[str, Any]) -> dict[str, Any]:
    """What every report of a decision holds. The values are None if nothing was compared."""
    slices = {"slices": details["slices"]} if "slices" in details else {}
    return {key: details.get(key) for key in _SUMMARY} | slices


def without_raw_rows(details: Mapping[str, Any]) -> dict[str, Any]:
    """For the registry, which everyone who serves a model can read."""
    rows = [each | {"fields": None} for each in details.get("newly_wrong", ())]
    return {**details, "newly_wrong": rows} if rows else dict(details)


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

    details: dict[str, Any] = {
        "monitor": monitor and dict(monitor),
        "require": {name: b.model_dump(exclude_none=True) for name, b in settings.require.items()},
        "min_gain": settings.min_gain,
        "figures": figures(challenger.figures),
        "champion_figures": figures(champion.figures) if champion else {},
    }
    if champion and champion.challenger_figures is not None:
        details["compared_figures"] = figures(champion.challenger_figures)
    if champion and monitor:
        details |= _comparison_details(challenger, champion, monitor)
    accept, decline = (partial(Decision, verdict, details=details) for verdict in (True, False))

    if monitor is None:
        return decline("there is no data.val to score it on")
    if challenger.unscored:
        return decline(f"it cannot be scored: {challenger.unscored}")
    name = monitor["metric"]
    if missing := settings.missing_floor(name, monitor["mode"]):
        return decline(f"promote {missing}")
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
    noise = _ROUNDING * max(abs(value), abs(other))
    gain = details["gain"] if abs(details["gain"]) > noise else 0
    ours, theirs = _distinguish(value, other) if gain else (f"{value:.4g}", f"{other:.4g}")
    verb = "beats" if gain > 0 else "is worse than" if gain < 0 else "ties with"
    reason, min_gain = f"{name} {ours} {verb} {to_beat}'s {theirs}", settings.min_gain
    if gain <= 0 <= min_gain:
        return decline(reason)
    if gain < min_gain - noise:
        by = "less than" if gain > 0 else "more than is allowed by"
        return decline(f"{reason} by {by} min_gain {min_gain:g}")
    comparison = champion.comparison or Comparison(0, problem="the rows were not compared")
    return Decision(*_weigh_evidence(reason, gain, noise, comparison, settings), details)


def _weigh_evidence(
    reason: str, gain: float, noise: float, comparison: Comparison, settings: PromoteConfig
) -> tuple[bool, str]:
    """Whether a gain that meets `min_gain` also meets `confidence` and `slices`, and why."""
    min_gain = settings.min_gain
    if settings.confidence:
        sure = f"{100 * settings.confidence:.10g}% confidence"
        if comparison.margin is None:
            return False, f"{reason}, but {sure} cannot be shown: {comparison.problem}"
        if (low := gain - comparison.margin) <= min_gain + noise:
            shown = f"a gain above {min_gain:g} is not shown with {sure}"
            return False, f"{reason}, but {shown}: it may be as low as {low:.3g}"
        reason += f", and the gain is at least {low:.3g} with {sure}"
    elif gain <= 0:
        reason += f", which min_gain {min_gain:g} allows"
    if settings.slices and comparison.slices is None:
        return False, f"{reason}, but its slices cannot be compared: {comparison.problem}"
    if dropped := [each for each in comparison.slices or () if each.declines]:
        return False, f"{reason}, but it has dropped {_describe_drops(dropped)}"
    return True, reason


def _comparison_details(
    challenger: ScoredVersion, champion: ScoredVersion, monitor: Mapping[str, str]
) -> dict[str, Any]:
    compared = champion.challenger_figures
    value = (challenger.figures if compared is None else compared).get(monitor["metric"])
    if value is None or (other := champion.figures.get(monitor["metric"])) is None:
        return dict.fromkeys(_SUMMARY)
    gain = value - other if monitor["mode"] == "max" else other - value
    found = champion.comparison.as_json(gain) if champion.comparison else {}
    return {**dict.fromkeys(_SUMMARY), "gain": gain, **found}


def _describe_drops(slices: Sequence[Slice]) -> str:
    named = [
        f"from {each.champion:.4g} to {each.challenger:.4g} where {each.by} is "
        f"{'missing' if each.value is None else each.value} ({each.rows} rows)"
        for each in slices[:_SLICES_IN_REASON]
    ]
    others = len(slices) - len(named)
    return ", ".join(named) + (f", and on {others} more" if others else "")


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
