"""`trainrelay check`: trains a few steps with and without a resume, and exports the result."""

import copy
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from trainrelay.artifact.schema import GateReport
from trainrelay.check import verdict
from trainrelay.check.promotion.launch import try_promotion
from trainrelay.check.verdict import ResumeVerdict, RunPart, StageEndState
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.disk.scratch import scratch_folder
from trainrelay.export import launch as exporting
from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.load import LoadedRecipe, Stage
from trainrelay.runs import lifecycle, slurm_jobs
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.store.folder import FolderStore
from trainrelay.training.launch import run_training_job

if TYPE_CHECKING:
    from trainrelay.check import jobs
else:
    jobs = LazyJobs(__name__)

log = logging.getLogger(__name__)

_GATE_ROWS = 256


class Rehearsal(NamedTuple):
    resumes: dict[str, ResumeVerdict]
    """By the stage's name."""
    exports: list[GateReport]


def rehearse(loaded: LoadedRecipe) -> Rehearsal:
    _ask_slurm(loaded)
    loaded = _cut_down(lifecycle.check_code(loaded))
    with scratch_folder("check") as scratch:
        whole, resumed, control = (
            RunContext(FolderStore(scratch).open(loaded.recipe.name, name), loaded)
            for name in ("whole", "resumed", "control")
        )
        if loaded.recipe.data.prepare:
            lifecycle.prepare_data(whole)
            for run in (resumed, control):
                run.store_once(PREPARED, lambda: whole.stored(PREPARED))
        try_promotion(whole)
        resumes, exports = {}, []
        for stage in loaded.stages:
            if stage.recipe.trains:
                resumes[stage.name] = _check_resume(stage, whole, resumed, control)
            else:
                _train(whole, stage, RunPart.WHOLE)
        latest = read_history(whole.run).choose("latest")
        for format in loaded.recipe.export.formats:
            log.info("exporting step %d as %s", latest.step, format)
            exports.append(exporting.export(whole, latest, format)[1])
        return Rehearsal(resumes, exports)


def _ask_slurm(loaded: LoadedRecipe) -> None:
    for recipe in [each.recipe for each in loaded.stages if each.recipe.train.engine == "slurm"]:
        if slurm_jobs.has_slurm():
            slurm_jobs.try_allocation(loaded, recipe)
            log.info("sbatch would accept train.slurm")
        else:
            log.warning("there is no sbatch here, so train.slurm is not checked against a cluster")


def _check_resume(
    stage: Stage, whole_run: RunContext, resumed_run: RunContext, control_run: RunContext
) -> ResumeVerdict:
    stages, train = whole_run.loaded.stages, stage.recipe.train
    prefix = f"stage {stage.name}: " if len(stages) > 1 else ""
    log.info("%straining a few steps", prefix)
    whole = control = _train(whole_run, stage, RunPart.WHOLE)
    log.info("%sagain, with a stop and a resume half-way", prefix)
    resumed = _train(resumed_run, stage, RunPart.FIRST_HALF)
    if was_stopped := not resumed.finished and resumed.step is not None:
        resumed = _train(resumed_run, stage, RunPart.SECOND_HALF)
    is_last = stage is stages[-1]
    if verdict.differ(whole, resumed) or not is_last:
        control = _train(control_run, stage, RunPart.WHOLE)
    # The next stage needs this one to have finished in each run, and the export needs it in one.
    for run, end in ((whole_run, whole), (resumed_run, resumed), (control_run, control)):
        if not end.finished and (run is whole_run or not is_last):
            _train(run, stage, RunPart.SKIP)
    if not was_stopped and not train.function:
        return ResumeVerdict(None, "it is too short to be stopped")
    if not was_stopped or resumed.step != whole.step:
        cause = f"train.function saved too little, or not in {verdict.FUNCTION_SECONDS} s"
        return ResumeVerdict(None, f"not tried: {cause}")
    return verdict.judge_resume(whole, resumed, control, whole.on_cpu or train.deterministic)


def _train(context: RunContext, stage: Stage, part: RunPart) -> StageEndState:
    context.claim()
    job = Job(jobs.train, context, stage.index, part)
    return run_training_job(job, context, stage, logging.DEBUG)


def _cut_down(loaded: LoadedRecipe) -> LoadedRecipe:
    export = loaded.recipe.export
    rows = min(export.max_rows or _GATE_ROWS, _GATE_ROWS)
    export = export.model_copy(update={"max_rows": rows, "output": None, "checkpoints": ["latest"]})
    small = copy.copy(loaded)
    small.stages = []
    for stage in loaded.stages:
        changes: dict[str, Any] = {"export": export}
        # No cluster can reach the scratch store.
        if (train := stage.recipe.train).engine != "torchrun":
            log.info("train.engine is %s; the rehearsal runs here, in one process", train.engine)
            here = {"engine": "torchrun", "processes": 1}
            if train.engine == "slurm" and train.device != "cpu":
                here["device"] = "auto"  # A login node seldom has a GPU.
            parts = {"accumulate": train.accumulate * train.processes}
            changes["train"] = train.model_copy(update=here | parts)
        small.stages.append(replace(stage, recipe=stage.recipe.model_copy(update=changes)))
    return small
