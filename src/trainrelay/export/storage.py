"""Writes exports among a run's files. One that passed stays whole until another is stored."""

import json
from pathlib import Path

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import REPORT, GateReport
from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.export import report_text
from trainrelay.process import child
from trainrelay.runs.exports import ExportRecord, record_export, recorded_exports
from trainrelay.store.base import Files, Run

_MARKDOWN = "report.md"
# These go beside an export's own folder. One holds the last refusal, and the other a copy that
# stands in while the export is being replaced.
_REFUSED, _SPARE = "-refused", "-new"


def store(run: Run, checkpoint: str, report: GateReport, source: Path, folder: str) -> ExportRecord:
    """Store the report, with the files in `source` if they passed, and put it on the run's list."""
    if not report["passed"]:
        return _write(run, checkpoint, report, source, folder + _REFUSED)
    spare_stands_in = folder + _SPARE in [each.folder for each in recorded_exports(run.info())]
    earlier = ModelArtifact.find(run.files, folder)
    if earlier and earlier.passed and not spare_stands_in:
        _write(run, checkpoint, report, source, folder + _SPARE)
    made = _write(run, checkpoint, report, source, folder)
    for obsolete in (folder + _SPARE, folder + _REFUSED):
        if paths := run.files.list(obsolete):
            _withdraw(run.files, obsolete)
            delete_unused(run, paths)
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
    )
    record_export(run, made)
    return made


def _write(
    run: Run, checkpoint: str, report: GateReport, source: Path, folder: str
) -> ExportRecord:
    _withdraw(run.files, folder)
    for name in child.with_heartbeats(report["files"]):
        run.files.put(f"{folder}/{name}", source / name)
    run.files.put(f"{folder}/{_MARKDOWN}", report_text.markdown(report).encode())
    # The report goes last, since it says that the export is whole.
    run.files.put(f"{folder}/{REPORT}", json.dumps(report, indent=2).encode())
    own = {f"{folder}/{name}" for name in (*report["files"], REPORT, _MARKDOWN)}
    delete_unused(run, [path for path in run.files.list(folder) if path not in own])
    return record(run, checkpoint, report, folder)


def _withdraw(files: Files, folder: str) -> None:
    """A report that names no file keeps a half-replaced folder from counting as damage."""
    if (artifact := ModelArtifact.find(files, folder)) and artifact.digests:
        files.put(f"{folder}/{REPORT}", json.dumps({"files": {}}).encode())
