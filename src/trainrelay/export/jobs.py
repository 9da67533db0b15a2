"""What an export's child processes run: the export, and a trial of its settings."""

from functools import partial

from trainrelay.artifact.schema import GateReport
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.restore import read_evidence, read_weights
from trainrelay.disk.full_disk import working_folder
from trainrelay.export import plots, settings_trial, storage
from trainrelay.export.export_model import ExportSource, export_model
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord


def export(
    context: RunContext, checkpoint: Checkpoint, format: str, target: str
) -> tuple[ExportRecord, GateReport]:
    """Stores the export under `target` if it passes. Returns it, with the gate's report."""
    run, scanned = context.run, context.scanned_files
    builder = context.builder(context.loaded.stages[checkpoint.stage])
    # Mended code may well answer otherwise than the code that trained.
    mended = context.code_changed_since(checkpoint)
    evidence = None if mended else read_evidence(run.files, checkpoint)
    with working_folder("export") as folder:
        weights = read_weights(run.files, checkpoint)
        store_plot = partial(plots.store_plot, run.files, checkpoint.step)
        source = ExportSource(run.run_id, checkpoint, weights, evidence, store_plot)
        report = export_model(builder, source, format, folder, scanned)
        storage.share_with_version(context, checkpoint, report)
        context.check_newest()
        return storage.store(run, checkpoint.sha256, report, folder, target), report


def try_settings(context: RunContext) -> None:
    settings_trial.try_settings(context.builder())
