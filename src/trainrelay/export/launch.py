"""Exports as the flow's process sees them. Nothing here imports torch."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.processor_runtime import PROCESSOR_FOLDER
from trainrelay.artifact.schema import METADATA, REPORT, GateReport
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import freeing, records
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import Damaged, Refused
from trainrelay.export import report_text, storage
from trainrelay.export.output_folder import copy_out
from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.export_formats import FORMATS
from trainrelay.recipe.sections.code import FileOrTarget
from trainrelay.runs import exports, extra_files
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.retries import RetryPolicy
from trainrelay.runs.slurm_jobs import run_device_job
from trainrelay.store.base import Run, key_of

if TYPE_CHECKING:
    from trainrelay.export import jobs
else:
    jobs = LazyJobs(__name__)

log = logging.getLogger(__name__)

# These say which files to make and where to copy them, and change no file.
_NOT_IN_KEY = {"checkpoints", "formats", "output"}


class ExportRefused(Refused):
    exports: Sequence[ExportRecord] = ()
    """The exports of this command. The run's own list may show earlier ones that passed."""


def try_export_settings(context: RunContext) -> None:
    """Call this only on the machine that will export: `deploy` may run on one without a GPU."""
    recipe, settings = context.recipe, context.recipe.export
    has_something_to_try = (
        settings.fp16
        or settings.provider == "cuda"
        or (settings.input_names or settings.output_names or settings.dynamic)
        or any(isinstance(choice, int) for choice in settings.checkpoints)
        or any(not isinstance(entry, str) for entry in settings.files)
        or "$data." in str(settings)
        or recipe.processor
    )
    if not (recipe.trains and settings.formats and has_something_to_try):
        return
    if records.has_committed(context.run.info().records):
        return  # a run that is under way must be able to finish its training
    job, what = Job(jobs.try_settings, context), "the trial of the export's settings"
    # Only a setting that needs a GPU is worth a wait in a cluster's queue.
    needs_gpu = settings.fp16 or settings.provider == "cuda"
    run = partial(run_device_job, context) if needs_gpu else context.run_quiet_job
    RetryPolicy(recipe.train.retries).call(run, job, what)


def chosen_checkpoints(context: RunContext) -> list[Checkpoint]:
    """The checkpoints that `export.checkpoints` selects, in the order of their steps."""
    history, choices = read_history(context.run), context.recipe.export.checkpoints
    if "every" in choices:
        for position, damage in history.unreadable.items():
            log.warning("step %d cannot be exported: %s", position.step, damage)
        choices = [*choices, "latest"]  # an error if there is none
    named = [history.choose(choice) for choice in choices if choice != "every"]
    found = {each.step: each for each in (history.live if "every" in choices else []) + named}
    return [found[step] for step in sorted(found)]


def export(
    context: RunContext, checkpoint: Checkpoint, format: str, again: bool = False
) -> tuple[ExportRecord, GateReport]:
    """Export and validate, unless that has been done. Returns the export and the gate's report."""
    folder = _folder(context, checkpoint, format)
    context.check_newest()
    if not again and (artifact := _passed_before(context, folder)):
        made = storage.record(context.run, checkpoint.sha256, artifact.report, folder)
    else:
        log.info("exporting step %d as %s", checkpoint.step, format)
        job = Job(jobs.export, context, checkpoint, format, folder)
        made, report = run_device_job(context, job, f"the {format} export's process")
        context.check_newest()
        artifact = ModelArtifact(context.run.files, made.folder, report, use_cache=True)
        context.scanned_files |= artifact.extra_digests
    if made.passed:
        log.info("%s", report_text.summary(artifact.report))
        _copy_out(context, checkpoint, artifact)
    return made, artifact.report


def require_passed(context: RunContext, made: Sequence[ExportRecord]) -> None:
    if refused := [ModelArtifact.open(context.run.files, e.folder) for e in made if not e.passed]:
        error = ExportRefused("\n".join(report_text.summary(each.report) for each in refused))
        error.exports = made
        raise error


def verify_exports(run: Run) -> Iterator[str]:
    """The damage to the files of every export that passed, and of every version."""
    is_freed = freeing.is_freed(run.info().records)
    paths = [] if is_freed else run.files.list("exports")
    for path in [*paths, *run.files.list("versions")]:
        folder, _, name = path.rpartition("/")
        if folder.count("/") == 1 and name == REPORT:
            try:
                if artifact := ModelArtifact.find(run.files, folder):
                    artifact.verify()
                else:
                    yield f"{path} cannot be read"
            except Damaged as damage:
                yield str(damage)
    # A run that has neither checkpoints nor exports left was cleared on purpose.
    if not is_freed and (paths or run.files.list("checkpoints")):
        for export in exports.recorded_exports(run.info()):
            if export.passed and (report := f"{export.folder}/{REPORT}") not in paths:
                yield f"{report} is missing"


def _folder(context: RunContext, checkpoint: Checkpoint, format: str) -> str:
    settings = context.recipe.export.model_dump_json(exclude=_NOT_IN_KEY, exclude_defaults=True)
    if processor := context.recipe.processor:
        settings += processor.model_dump_json(exclude_defaults=True)
    other_code = context.code_digest if context.code_changed_since(checkpoint) else ""
    key = key_of(checkpoint.sha256 + settings + other_code)[:12]
    return f"exports/step-{checkpoint.step:08d}-{format}-{key}"


def _passed_before(context: RunContext, folder: str) -> ModelArtifact | None:
    artifact = ModelArtifact.find(context.run.files, folder)
    if not (artifact and artifact.passed and _is_current(context, artifact)):
        return None
    try:
        artifact.verify()
    except Damaged as damage:
        log.warning("an earlier export is damaged, and is made again: %s", damage)
        return None
    return artifact


def _is_current(context: RunContext, artifact: ModelArtifact) -> bool:
    """Whether an export holds what the paths in `export.files` and `processor.files` hold now."""
    shipped, root = artifact.extra_digests, context.loaded.folders[0]
    if "processor" in artifact.report and (processor := context.recipe.processor):
        prefix = f"{PROCESSOR_FOLDER}/"
        own = {n.removeprefix(prefix): shipped.pop(n) for n in [*shipped] if n.startswith(prefix)}
        if not _holds(own, processor.files, root, has_others=True):
            return False
    return _holds(shipped, context.recipe.export.files, root)


def _holds(
    shipped: dict[str, str], entries: Sequence[FileOrTarget], root: Path, has_others: bool = False
) -> bool:
    paths = [root / Path(each).expanduser() for each in entries if isinstance(each, str)]
    try:
        present = {
            name: file_sha256(file)
            for path in paths
            for name, file in extra_files.list_path(path)[0].items()
        }
    except OSError:  # the export will say what cannot be read
        return False
    if has_others or len(paths) < len(entries):  # such as those that a target wrote
        folders = tuple(f"{path.resolve().name}/" for path in paths if path.is_dir())
        shipped = {n: each for n, each in shipped.items() if n in present or n.startswith(folders)}
    return shipped == present


def _copy_out(context: RunContext, checkpoint: Checkpoint, artifact: ModelArtifact) -> None:
    if (output := context.recipe.export.output) is None:
        return
    run_id, format = context.run.run_id, artifact.report["format"]
    folders = [_folder(context, checkpoint, other) for other in FORMATS if other != format]
    others = filter(None, (ModelArtifact.find(context.run.files, folder) for folder in folders))
    keep = {each.digests[METADATA] for each in others if each.passed and _is_current(context, each)}
    name = output.name.format(
        name=context.recipe.name, run=run_id, step=checkpoint.step, format=format
    )
    root = context.loaded.folders[0] / Path(output.folder).expanduser()
    log.info("copied it to %s", copy_out(artifact, run_id, root, name, keep))
