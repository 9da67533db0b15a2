"""One export of one checkpoint in one format: the job of an export process."""

import json
import tempfile
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.checkpoint.restore import read_weights
from trainrelay.export import reporting
from trainrelay.export.produce import Origin, produce
from trainrelay.process import child
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import REPORT


def export(context: RunContext, checkpoint: Checkpoint, format: str, target: str) -> dict[str, Any]:
    """Stores the report under `target`, with the export if it passed, and returns the report."""
    context.patience.on_wait = child.beat
    files = context.run.files
    builder = context.builder(context.source.stages[checkpoint.stage])
    origin = Origin(context.run.run_id, checkpoint.step, checkpoint.sha256, checkpoint.metrics)
    with tempfile.TemporaryDirectory(prefix="trainrelay-export-") as scratch:
        report = produce(builder, read_weights(files, checkpoint), origin, format, Path(scratch))
        for name in child.beating(report["files"]):
            files.put(f"{target}/{name}", Path(scratch, name))
    files.put(f"{target}/report.md", reporting.markdown(report).encode())
    files.put(f"{target}/{REPORT}", json.dumps(report, indent=2).encode())
    for path in files.list(target):
        if path.removeprefix(f"{target}/") not in (*report["files"], REPORT, "report.md"):
            files.delete(path)
    return report
