"""What an export's child processes run."""

from trainrelay.artifact.schema import GateReport
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.restore import read_evidence, read_weights
from trainrelay.export import settings_trial, storage
from trainrelay.export.export_model import SourceCheckpoint, export_model
from trainrelay.export.full_disk import working_folder
from trainrelay.process import child
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord


def try_settings(context: RunContext) -> None:
    context.outage_retry.on_wait = child.heartbeat
    settings_trial.try_settings(context.builder())


def export(
    context: RunContext, checkpoint: Checkpoint, format: str, target: str
) -> tuple[ExportRecord, GateReport]:
    """Stores the export under `target` if it passes. Returns it, with the gate's report."""
    context.outage_retry.on_wait = child.heartbeat
    files = context.run.files
    builder = context.builder(context.loaded.stages[checkpoint.stage])
    metrics = dict(checkpoint.metrics)
    source = SourceCheckpoint(context.run.run_id, checkpoint.step, checkpoint.sha256, metrics)
    # Mended code may well answer otherwise than the code that trained.
    evidence = None if context.code_changed_since(checkpoint) else read_evidence(files, checkpoint)
    with working_folder("export") as scratch:
        weights = read_weights(files, checkpoint)
        report = export_model(
            builder, weights, source, format, scratch, evidence, context.scanned_files
        )
        context.check_newest()
        return storage.store(context.run, checkpoint.sha256, report, scratch, target), report
