"""Training as the flow's process sees it. Nothing here imports torch."""

import logging
from collections.abc import Callable
from typing import Any

from trainrelay.checkpoint.protocol import policy, records, tags
from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.process import supervise
from trainrelay.recipe.load import Stage
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext
from trainrelay.runs.retries import RetryPolicy
from trainrelay.training import competition

_LAUNCHERS = {
    "torchrun": "trainrelay.training.engines.torchrun:launch",
    "ray": "trainrelay.training.engines.ray_train:launch",
}
# DDP prints advice to turn this off, which the user cannot do, and exact resumes depend on it.
supervise.output_log.addFilter(
    lambda line: "find_unused_parameters=True was" not in line.getMessage()
)


def train_stage(
    context: RunContext, stage: Stage, on_save: Callable[[int], None] = lambda _: None
) -> records.StageResult:
    """One attempt at `stage`, in a child process, unless the stage has finished."""
    competition.record_earlier_best(context, stage)
    result = records.results(context.run.info().records).get(stage.index)
    result = result or _attempt(context, stage, on_save)
    if stage.index == len(context.loaded.stages) - 1:
        competition.verify_winner(context)
    return result


def _attempt(
    context: RunContext, stage: Stage, on_save: Callable[[int], None]
) -> records.StageResult:

    def watch(record: logging.LogRecord) -> None:
        if hasattr(record, "saved"):
            on_save(record.saved)

    context.claim()
    finished: records.StageResult = call_ranks(
        "trainrelay.training.stage:train", context, stage.index, watch=watch
    )
    return finished


def call_ranks(job: str, context: RunContext, index: int, *more: Any, **options: Any) -> Any:
    """Call `job` in each process of the stage. To the supervisor, a launcher stands for them."""
    settings = context.loaded.stages[index].recipe.train
    launcher = []
    if settings.engine == "ray" or settings.processes > 1:
        launcher = [_LAUNCHERS[settings.engine]]
    return supervise.call(
        *launcher,
        *(job, context, index, *more),
        what="the training process",
        hang_timeout=settings.hang_timeout,
        **options,
    )


def retries_for(context: RunContext, stage: Stage) -> RetryPolicy:
    def restored() -> int:
        points = records.resume_points(context.run.info().records).values()
        return max((point.step for point in points if point), default=0)

    return RetryPolicy(stage.recipe.train.retries, restored)


def tidy(context: RunContext) -> None:
    """Once a run has finished, remove what was kept only for its exports or for a resume."""
    run, recipe = context.run, context.recipe
    if recipe.checkpoint.drop_optimizer:
        records.record_optimizer_dropped(run)
    history = read_history(run)
    if history.unreadable or not history.live:
        return  # damage is for `verify` to show, and for the user to mend
    needed = exports.awaited_steps(run, recipe.export, history.live) | {history.choose("best").step}
    needed |= {result.best for result in records.results(history.records).values()}
    kept = policy.kept(history.live, recipe.checkpoint.keep, needed)
    records.check_newest(run, context.attempt or records.newest_claim(history.records))
    if len(kept) < len(history.live):
        tags.set_kept(run, policy.as_kept_steps(kept, recipe.checkpoint.keep))
    delete_unused(run, history.unused(kept))
