"""Writes exports among a run's files. One that passed stays whole until another is stored."""

import json
import uuid
from pathlib import Path

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import REPORT, GateReport
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import freeing
from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.export import report_text
from trainrelay.process import child
from trainrelay.recipe.export_formats import ONNX
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import (
    MARKDOWN_REPORT,
    ExportRecord,
    is_local,
    record_export,
    recorded_exports,
)
from trainrelay.store.base import Files, Run

# These go beside an export's own folder. One holds the last refusal, and the other a copy that
# stands in while the export is being replaced.
_REFUSED, _SPARE = "-refused", "-new"

SHARED_FROM_BYTES = 64 << 20


def share_with_version(context: RunContext, checkpoint: Checkpoint, report: GateReport) -> None:
    """Have `store` put the files straight into a version's folder, if they are to become one.

    A shared export's path is a copy in the cache, which does not last. So a local store keeps a
    small export apart, and its path is then the stored file itself. It does the same with any
    after the first, since nothing replaces a version's folder, and each would add a copy.
    """
    run, recipe, choices = context.run, context.recipe, context.recipe.export.checkpoints
    is_wanted = recipe.promote and report["passed"] and report["format"] == ONNX.name
    if not is_wanted or "every" in choices:
        return
    if is_local(run) and ((report["bytes"] or 0) < SHARED_FROM_BYTES or run.files.list("versions")):
        return
    history = read_history(run)
    chosen = sorted(map(history.choose, choices), key=lambda each: each.step)
    if history.best_of(chosen).step == checkpoint.step:
        # No folder is written twice, so neither a later export nor a slow one changes a version.
        report["stored_in"] = f"versions/step-{checkpoint.step:08d}-onnx-{uuid.uuid4().hex[:12]}"


def store(run: Run, checkpoint: str, report: GateReport, source: Path, folder: str) -> ExportRecord:
    """Store the report, with the files in `source` if they passed, and put it on the run's list."""
    if not report["passed"]:
        return _write(run, checkpoint, report, source, folder + _REFUSED)
    if shared := report.get("stored_in"):
        _put_files(run.files, report, source, shared)
    spare_stands_in = folder + _SPARE in [each.folder for each in recorded_exports(run.info())]
    earlier = ModelArtifact.find(run.files, folder)
    if earlier and earlier.passed and not spare_stands_in:
        _write(run, checkpoint, report, source, folder + _SPARE)
    made = _write(run, checkpoint, report, source, folder)
    for obsolete in (folder + _SPARE, folder + _REFUSED):
        if paths := run.files.list(obsolete):
            _withdraw(run.files, obsolete)
            delete_unused(run, paths)
    if freeing.is_freed(run.info().records):
        delete_unused(run, run.files.list(folder))
        raise freeing.Freed(f"run {run.run_id} was freed by `prune` while it was being exported")
    return made


def record(run: Run, checkpoint: str, report: GateReport, folder: str) -> ExportRecord:
    """Put the export in `folder` on the run's list."""
    made = ExportRecord(
        format=report["format"],
        step=report["step"],
        checkpoint=checkpoint,
        passed=report["passed"],
        provider=report["provider"],
        folder=folder,
        file=report["file"],
        metrics=report.get("rebuilt_metrics"),
        optimized=report.get("optimized"),
    )
    record_export(run, made)
    return made


def _write(
    run: Run, checkpoint: str, report: GateReport, source: Path, folder: str
) -> ExportRecord:
    _withdraw(run.files, folder)
    names = [] if "stored_in" in report else list(report["files"])
    if names:
        _put_files(run.files, report, source, folder)
    run.files.put(f"{folder}/{MARKDOWN_REPORT}", report_text.markdown(report).encode())
    # The report goes last, since it says that the export is whole.
    run.files.put(f"{folder}/{REPORT}", json.dumps(report, indent=2).encode())
    own = {f"{folder}/{name}" for name in (*names, REPORT, MARKDOWN_REPORT)}
    delete_unused(run, [path for path in run.files.list(folder) if path not in own])
    return record(run, checkpoint, report, folder)


def _put_files(files: Files, report: GateReport, source: Path, folder: str) -> None:
    for name in child.with_heartbeats(report["files"]):
        files.put(f"{folder}/{name}", source / name)
        files.keep_copy(f"{folder}/{name}", source / name)


def _withdraw(files: Files, folder: str) -> None:
    """A report that names no file keeps a half-replaced folder from counting as damage."""
    if (artifact := ModelArtifact.find(files, folder)) and artifact.digests:
        files.put(f"{folder}/{REPORT}", json.dumps({"files": {}}).encode())
