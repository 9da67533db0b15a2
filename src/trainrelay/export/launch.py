"""Exports as the flow's process sees them. Nothing here imports torch."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import Damaged, Refused
from trainrelay.export import report_text, storage
from trainrelay.export.output_folder import copy_out
from trainrelay.process import supervise
from trainrelay.recipe.schema import ExportConfig
from trainrelay.runs import exports, extra_files
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import METADATA, REPORT, ExportRecord
from trainrelay.runs.retries import RetryPolicy
from trainrelay.store.base import Files, Run, key_of

log = logging.getLogger(__name__)

# These say which files to make and where to copy them, and change no file.
_NOT_IN_KEY = {"checkpoints", "formats", "output"}


class ExportRefused(Refused):
    exports: Sequence[ExportRecord] = ()
    """Those of this command. The run's own list may show earlier ones that passed."""


def try_export_settings(context: RunContext) -> None:
    """Only on the machine that will export, since `deploy` may run on one without a GPU."""
    recipe = context.recipe
    if not (recipe.trains and _has_something_to_try(recipe.export)):
        return
    if records.has_committed(context.run.info().records):
        return  # a run that is under way must be able to finish its training
    RetryPolicy(recipe.train.retries).call(
        supervise.call,
        "trainrelay.export.settings_trial:dry_run",
        context,
        what="the trial of the export's settings",
        hang_timeout=max(recipe.train.hang_timeout, 1800),
        output_level=logging.DEBUG,
    )


def _has_something_to_try(settings: ExportConfig) -> bool:
    return bool(settings.formats) and any(
        (
            settings.fp16 or settings.provider == "cuda",
            settings.input_names or settings.output_names or settings.dynamic,
            any(isinstance(choice, int) for choice in settings.checkpoints),
            any(not isinstance(entry, str) for entry in settings.files),
            "$data." in str(settings),
        )
    )


def chosen_checkpoints(context: RunContext) -> list[Checkpoint]:
    """The checkpoints that `export.checkpoints` means."""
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
) -> tuple[ExportRecord, dict[str, Any]]:
    """Export and validate, unless that has been done. Returns the export and the gate's report."""
    folder = _folder(context, checkpoint, format)
    context.check_newest()
    if not again and (report := _passed_before(context, folder)):
        exports.record_export(
            context.run, made := storage.described(report, checkpoint.sha256, folder)
        )
    else:
        log.info("exporting step %d as %s", checkpoint.step, format)
        made, report = supervise.call(
            "trainrelay.export.job:export",
            context,
            checkpoint,
            format,
            folder,
            what=f"the {format} export's process",
            hang_timeout=max(context.recipe.train.hang_timeout, 1800),
            output_level=logging.DEBUG,
        )
        context.check_newest()
    if made.passed:
        log.info("%s", report_text.summary(report))
        _copy_out(context, checkpoint, made, report["files"])
    return made, report


def require_passed(context: RunContext, made: Sequence[ExportRecord]) -> None:
    refused = [report_text.summary(read_report(context.run.files, e)) for e in made if not e.passed]
    if refused:
        error = ExportRefused("\n".join(refused))
        error.exports = made
        raise error


def read_report(files: Files, export: ExportRecord) -> dict[str, Any]:
    if not (report := storage.read(files, export.folder)):
        raise Damaged(f"{export.folder}/{REPORT} is missing, or cannot be read")
    return report


def verify_exports(run: Run) -> Iterator[str]:
    """The damage to the files of every export that passed, and of every version."""
    paths = run.files.list("exports")
    for path in [*paths, *run.files.list("versions")]:
        folder, _, name = path.rpartition("/")
        if folder.count("/") == 1 and name == REPORT:
            try:
                storage.verified_files(run.files, folder, storage.read(run.files, folder)["files"])
            except Damaged as damage:
                yield str(damage)
            except KeyError:
                yield f"{path} cannot be read"
    # A run that has neither checkpoints nor exports left was cleared on purpose.
    if paths or run.files.list("checkpoints"):
        for export in exports.recorded_exports(run.info()):
            if export.passed and (report := f"{export.folder}/{REPORT}") not in paths:
                yield f"{report} is missing"


def extra_digests(digests: Mapping[str, str]) -> dict[str, str]:
    """Those of an export's digests that belong to `export.files`."""
    return {name: each for name, each in digests.items() if name not in extra_files.RESERVED}


def _folder(context: RunContext, checkpoint: Checkpoint, format: str) -> str:
    settings = context.recipe.export.model_dump_json(exclude=_NOT_IN_KEY, exclude_defaults=True)
    other_code = context.code_digest if context.code_changed_since(checkpoint) else ""
    key = key_of(checkpoint.sha256 + settings + other_code)[:12]
    return f"exports/step-{checkpoint.step:08d}-{format}-{key}"


def _passed_before(context: RunContext, folder: str) -> dict[str, Any] | None:
    report = storage.read(context.run.files, folder)
    if not report.get("passed") or not _has_present_files(context, report["files"]):
        return None
    try:
        storage.verified_files(context.run.files, folder, report["files"])
    except Damaged as damage:
        log.warning("an earlier export is damaged, and is made again: %s", damage)
        return None
    return report


def _has_present_files(context: RunContext, digests: Mapping[str, str]) -> bool:
    """Whether an export holds what the paths in `export.files` hold now."""
    entries = context.recipe.export.files
    paths = [_resolved(context, each) for each in entries if isinstance(each, str)]
    try:
        present = {
            name: file_sha256(file)
            for path in paths
            for name, file in extra_files.list_path(path)[0].items()
        }
    except OSError:  # the export will say what cannot be read
        return False
    shipped = extra_digests(digests)
    if len(paths) < len(entries):  # the other files are those that a target wrote
        folders = tuple(f"{path.resolve().name}/" for path in paths if path.is_dir())
        shipped = {n: each for n, each in shipped.items() if n in present or n.startswith(folders)}
    return shipped == present


def _copy_out(
    context: RunContext, checkpoint: Checkpoint, made: ExportRecord, digests: dict[str, str]
) -> None:
    if (output := context.recipe.export.output) is None:
        return
    run = context.run

    def is_current(format: str, metadata: str) -> bool:
        files = storage.read(run.files, _folder(context, checkpoint, format)).get("files", {})
        return files.get(METADATA) == metadata and _has_present_files(context, files)

    name = output.name.format(
        name=context.recipe.name, run=run.run_id, step=made.step, format=made.format
    )
    files = storage.verified_files(run.files, made.folder, digests)
    root = _resolved(context, output.folder)
    log.info("copied it to %s", copy_out(files, made.format, run.run_id, root, name, is_current))


def _resolved(context: RunContext, path: str) -> Path:
    return context.loaded.folders[0] / Path(path).expanduser()
