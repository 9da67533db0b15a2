"""Training as the flow's process sees it. Nothing here imports torch."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.process import events, supervise
from trainrelay.process.job import Job, LazyJobs, R, Resources
from trainrelay.process.launch import run_job
from trainrelay.recipe.load import Stage
from trainrelay.runs import slurm_jobs
from trainrelay.runs.context import RunContext
from trainrelay.runs.journal.attempts import noting_attempt
from trainrelay.runs.journal.best import best_metric, note_metric
from trainrelay.training import competition

if TYPE_CHECKING:
    from trainrelay.training import jobs
else:
    jobs = LazyJobs(__name__)

# DDP prints advice to turn this off, which the user cannot do, and exact resumes depend on it.
supervise.output_log.addFilter(
    lambda line: "find_unused_parameters=True was" not in line.getMessage()
)


def train_stage(
    context: RunContext, stage: Stage, on_save: Callable[[int], None] = lambda _: None
) -> records.StageResult:
    """One attempt at `stage`, in a child process, unless the stage has finished."""

    def on_event(event: events.Event) -> None:
        if isinstance(event, events.CheckpointSaved):
            on_save(event.step)
        elif isinstance(event, events.Throughput):
            note.throughput = event

    competition.record_earlier_best(context, stage)
    result = records.results(context.run.info().records).get(stage.index)
    has_trained = result is None
    if result is None:
        context.claim()
        job = Job(jobs.train, context, stage.index)
        with noting_attempt(context, stage) as note:
            result = run_training_job(job, context, stage, on_event=on_event)
    if stage.index == len(context.loaded.stages) - 1:
        competition.verify_winner(context)
    if has_trained:
        note_metric(context.run, best_metric(read_history(context.run)))
    return result


def run_training_job(
    job: Job[R],
    context: RunContext,
    stage: Stage,
    output_level: int = logging.INFO,
    on_event: Callable[[events.Event], None] | None = None,
) -> R:
    """Run `job` in each of the processes that the stage's `train` section asks for."""
    train, resources = stage.recipe.train, None
    if train.engine == "slurm":
        resources = slurm_jobs.training_resources(context, stage.recipe)
    elif train.engine != "torchrun" or train.processes > 1:
        resources = Resources(train.engine, train.processes, train.device)
    return run_job(
        job,
        what="the training process",
        resources=resources,
        hang_timeout=train.hang_timeout,
        output_level=output_level,
        on_event=on_event,
    )
