"""A rehearsal as the command's process sees it."""

import copy
import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trainrelay.artifact.schema import GateReport
from trainrelay.check import plan
from trainrelay.check.plan import Part, ResumeVerdict, StageEndState
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.disk.scratch import scratch_folder
from trainrelay.export import launch as exporting
from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.load import LoadedRecipe, Stage
from trainrelay.runs import lifecycle
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.store.folder import FolderStore
from trainrelay.training.launch import run_training_job

if TYPE_CHECKING:
    from trainrelay.check import jobs
else:
    jobs = LazyJobs(__name__)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rehearsal:
    resumes: dict[str, ResumeVerdict]
    """By the stage's name."""
    exports: list[GateReport]
    """The gate's reports."""


def rehearse(loaded: LoadedRecipe) -> Rehearsal:
    loaded = _cut_down(lifecycle.check_code(loaded))
    with scratch_folder("check") as scratch:
        store = FolderStore(scratch)
        names = "whole", "resumed", "control"
        runs = [RunContext(store.open(loaded.recipe.name, name), loaded) for name in names]
        if loaded.recipe.data.prepare:
            lifecycle.prepare_data(runs[0])
            for run in runs[1:]:
                run.store_once(PREPARED, lambda: runs[0].stored(PREPARED))
        resumes = {}
        for stage in loaded.stages:
            if stage.recipe.trains:
                resumes[stage.name] = _resume(stage, *runs)
            else:
                _train(runs[0], stage, Part.WHOLE)
        latest = read_history(runs[0].run).choose("latest")
        formats = loaded.recipe.export.formats
        return Rehearsal(resumes, [exporting.export(runs[0], latest, each)[1] for each in formats])


def _resume(stage: Stage, *runs: RunContext) -> ResumeVerdict:
    loaded, train = runs[0].loaded, stage.recipe.train
    prefix = f"stage {stage.name}: " if len(loaded.stages) > 1 else ""
    log.info("%straining a few steps", prefix)
    whole = _train(runs[0], stage, Part.WHOLE)
    log.info("%sagain, with a stop and a resume half-way", prefix)
    half = resumed = _train(runs[1], stage, Part.FIRST_HALF)
    if not half.finished and half.step is not None:
        resumed = _train(runs[1], stage, Part.SECOND_HALF)
    control = whole
    is_last = stage is loaded.stages[-1]
    if plan.differ(whole, resumed) or not is_last:
        control = _train(runs[2], stage, Part.WHOLE)
    for run, ending in zip(runs[: 1 if is_last else 3], (whole, resumed, control), strict=False):
        if not ending.finished:
            _train(run, stage, Part.SKIP)
    if resumed is half and not train.function:
        return ResumeVerdict(None, "it is too short to be stopped")
    if resumed is half or resumed.step != whole.step:
        seconds = plan.FUNCTION_SECONDS
        return ResumeVerdict(
            None, f"not tried: train.function saved too little, or not in {seconds} s"
        )
    return plan.judge(whole, resumed, control, whole.on_cpu or train.deterministic)


def _train(context: RunContext, stage: Stage, part: Part) -> StageEndState:
    context.claim()
    state = run_training_job(Job(jobs.train, context, stage.index, part), stage, logging.DEBUG)
    assert state is not None
    return state


def _cut_down(loaded: LoadedRecipe) -> LoadedRecipe:
    export = loaded.recipe.export
    rows = min(export.max_rows or plan.GATE_ROWS, plan.GATE_ROWS)
    export = export.model_copy(update={"max_rows": rows, "output": None, "checkpoints": ["latest"]})
    small = copy.copy(loaded)
    small.stages = []
    for stage in loaded.stages:
        changes: dict[str, Any] = {"export": export}
        if stage.recipe.train.engine == "ray":  # no cluster could reach the scratch store
            log.info("train.engine is ray; the rehearsal runs here, in one process")
            here = {"engine": "torchrun", "processes": 1}
            parts = {"accumulate": stage.recipe.train.accumulate * stage.recipe.train.processes}
            changes["train"] = stage.recipe.train.model_copy(update=here | parts)
        small.stages.append(replace(stage, recipe=stage.recipe.model_copy(update=changes)))
    return small
