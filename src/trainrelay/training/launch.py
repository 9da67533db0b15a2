"""Training as the flow's process sees it. Nothing here imports torch."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from trainrelay.checkpoint.protocol import policy, records, tags
from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.process import events, supervise
from trainrelay.process.job import Job, LazyJobs, Resources
from trainrelay.process.launch import run_job
from trainrelay.recipe.load import Stage
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext
from trainrelay.runs.retries import RetryPolicy
from trainrelay.training import competition

if TYPE_CHECKING:
    from trainrelay.training import jobs
else:
    jobs = LazyJobs(__name__)

R = TypeVar("R")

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
    def on_event(event: events.Event) -> None:
        if isinstance(event, events.CheckpointSaved):
            on_save(event.step)

    context.claim()
    return run_training_job(Job(jobs.train, context, stage.index), stage, on_event=on_event)


def run_training_job(
    job: Job[R],
    stage: Stage,
    output_level: int = logging.INFO,
    on_event: Callable[[events.Event], None] = lambda _: None,
) -> R:
    """Run `job` in each of the processes that the stage's `train` section asks for."""
    train = stage.recipe.train
    is_local = train.engine == "torchrun" and train.processes == 1
    return run_job(
        job,
        what="the training process",
        resources=Resources("local" if is_local else train.engine, train.processes, train.device),
        hang_timeout=train.hang_timeout,
        output_level=output_level,
        on_event=on_event,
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
