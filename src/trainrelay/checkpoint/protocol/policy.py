"""When to save and what to keep, as pure functions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from trainrelay.checkpoint.format.manifest import CheckpointInfo, KeptSteps
from trainrelay.recipe.schema import CadenceConfig, KeepConfig, PeriodConfig

S = TypeVar("S", bound=CheckpointInfo)


def period_ends(period: PeriodConfig, step: int, finished_epoch: int | None) -> bool:
    """`finished_epoch` is the count of epochs, if `step` was the last of one."""
    by_steps = period.steps and step % period.steps == 0
    by_epochs = period.epochs and finished_epoch and finished_epoch % period.epochs == 0
    return bool(by_steps or by_epochs)


def time_is_up(cadence: CadenceConfig, seconds_since_save: float, cost_of_save: float) -> bool:
    by_seconds = cadence.seconds and seconds_since_save >= cadence.seconds
    by_overhead = cadence.overhead and seconds_since_save * cadence.overhead >= cost_of_save
    return bool(by_seconds or by_overhead)


def ranked(checkpoints: Sequence[S], first_stage: int | None = None) -> list[S]:
    """The scored checkpoints of the last stage, or of all from `first_stage` on, best first.

    Ties go to the later stage, and within a stage to the earlier step.
    """
    if not checkpoints:
        return []
    newest = max(checkpoints, key=lambda each: each.step)
    first = newest.stage if first_stage is None else first_stage
    # A script may change what it monitors, and two metrics' values do not compare.
    peers = [c for c in checkpoints if c.stage >= first and c.monitor == newest.monitor]
    scored = [(-c.score, -c.stage, c.step, c) for c in peers if c.score is not None]
    return [each for *_, each in sorted(scored, key=lambda entry: entry[:3])]


def best(checkpoints: Sequence[S], first_stage: int | None = None) -> S | None:
    return next(iter(ranked(checkpoints, first_stage)), None)


def best_by(monitor: Mapping[str, str], checkpoints: Sequence[S]) -> S | None:
    return best([replace(each, monitor=monitor) for each in checkpoints])


def top(checkpoints: Sequence[S], keep: KeepConfig) -> list[S]:
    """The `keep.best` best, and at least the best one."""
    return ranked(checkpoints)[: max(1, keep.best)]


def kept(checkpoints: Sequence[S], keep: KeepConfig, needed: Collection[int] = ()) -> list[S]:
    """The ones to keep. `checkpoints` are in order of step."""
    steps = {each.step for each in [*checkpoints[-keep.last :], *ranked(checkpoints)[: keep.best]]}
    steps |= permanent_steps(checkpoints, keep) | set(needed)
    # A fall-back to any of them must still find the best that it remembers.
    steps |= {each.best for each in checkpoints if each.step in steps and each.best is not None}
    return [each for each in checkpoints if each.step in steps]


def as_kept_steps(checkpoints: Sequence[CheckpointInfo], keep: KeepConfig) -> KeptSteps:
    """The steps of `checkpoints`, which `kept` gave, in a form that does not grow with the run."""
    by_rule = KeptSteps(checkpoints[-keep.last :][0].step, keep.every, ())
    others = tuple(each.step for each in checkpoints if each.step not in by_rule)
    return KeptSteps(by_rule.since, by_rule.every, others)


def is_permanent(keep: KeepConfig, step: int) -> bool:
    return keep.every is not None and step % keep.every == 0


def permanent_steps(checkpoints: Sequence[CheckpointInfo], keep: KeepConfig) -> set[int]:
    """The steps that `keep.every` keeps, and the best that each of them names."""
    multiples = [each for each in checkpoints if is_permanent(keep, each.step)]
    return {step for each in multiples for step in (each.step, each.best) if step is not None}


def retention_candidates(
    checkpoints: Sequence[S], keep: KeepConfig, permanent: Collection[int]
) -> list[S]:
    """`checkpoints` without the permanent ones that have no say in what else is kept."""
    leading = {each.step for each in kept(checkpoints, keep.model_copy(update={"every": None}))}
    return [
        each
        for each in checkpoints
        if each.step not in permanent or each.step in leading or each.stage != checkpoints[-1].stage
    ]
