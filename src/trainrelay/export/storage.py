"""Exports among a run's files. One that passed stays whole until another has been stored."""

import json
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.protocol.deletion import delete_unused
from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import Damaged
from trainrelay.export import report_text
from trainrelay.process import child
from trainrelay.runs import exports
from trainrelay.runs.exports import REPORT, ExportRecord
from trainrelay.store.base import Files, Run

_MARKDOWN = "report.md"
# Beside an export's own folder: the last refusal, and a copy that stands in while it is replaced.
_REFUSED, _SPARE = "-refused", "-new"


def store(
    run: Run, checkpoint: str, report: dict[str, Any], source: Path, folder: str
) -> ExportRecord:
    """Store the report, with the files in `source` if they passed, and put it on the run's list."""

    def write(target: str) -> ExportRecord:
        _write(run, report, source, target)
        exports.record_export(run, made := described(report, checkpoint, target))
        return made

    if not report["passed"]:
        return write(folder + _REFUSED)
    stands_in = folder + _SPARE in [each.folder for each in exports.recorded_exports(run.info())]
    if read(run.files, folder).get("passed") and not stands_in:
        write(folder + _SPARE)
    made = write(folder)
    for obsolete in (folder + _SPARE, folder + _REFUSED):
        if paths := run.files.list(obsolete):
            _withdraw(run.files, obsolete)
            delete_unused(run, paths)
    return made


def read(files: Files, folder: str) -> dict[str, Any]:
    """The report in `folder`. It is empty if there is none that can be read."""
    try:
        return dict(json.loads(files.get(f"{folder}/{REPORT}") or "{}"))
    except (ValueError, TypeError):
        return {}


def described(report: dict[str, Any], checkpoint: str, folder: str) -> ExportRecord:
    facts = {key: report[key] for key in ("format", "step", "passed", "provider", "file")}
    return ExportRecord(
        checkpoint=checkpoint, folder=folder, metrics=report.get("rebuilt_metrics"), **facts
    )


def verified_files(files: Files, folder: str, digests: dict[str, str]) -> dict[str, Path]:
    """Local copies of the very bytes that passed the gate."""
    present = set(files.list(folder))
    local = {
        name: files.local(f"{folder}/{name}") for name in digests if f"{folder}/{name}" in present
    }
    for name, digest in digests.items():
        if name not in local or file_sha256(local[name]) != digest:
            raise Damaged(f"{folder}/{name} is missing, or is not the file that was validated")
    return local


def _write(run: Run, report: dict[str, Any], source: Path, target: str) -> None:
    _withdraw(run.files, target)
    for name in child.with_heartbeats(report["files"]):
        run.files.put(f"{target}/{name}", source / name)
    run.files.put(f"{target}/{_MARKDOWN}", report_text.markdown(report).encode())
    # The report goes last, since it says that the export is whole.
    run.files.put(f"{target}/{REPORT}", json.dumps(report, indent=2).encode())
    own = {f"{target}/{name}" for name in (*report["files"], REPORT, _MARKDOWN)}
    delete_unused(run, [path for path in run.files.list(target) if path not in own])


def _withdraw(files: Files, folder: str) -> None:
    """A report that names no file keeps a half-replaced folder from counting as damage."""
    if read(files, folder).get("files"):
        files.put(f"{folder}/{REPORT}", json.dumps({"files": {}}).encode())
