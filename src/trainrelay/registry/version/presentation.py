"""Makes MLflow's pages show a new version: its own figures, and a link to it from its run."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.registry.description import tell
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.journal.best import metric_of, note_metric
from trainrelay.runs.report import shipped_metrics
from trainrelay.store.base import Point, display_name
from trainrelay.store.mlflow.registered_model import RegisteredModel

# The table of runs looks for the versions of only those runs that have this tag. A model that is
# listed in it would be shown a second time, beside its version.
_HAS_MODEL = {"mlflow.log-model.history": "[]"}


def present_version(
    context: RunContext,
    model: RegisteredModel,
    version: int,
    checkpoint: Checkpoint,
    exports: Sequence[ExportRecord],
) -> None:
    """MLflow compares versions by each curve's last point, so their figures are curves apart."""
    run, metrics = context.run, shipped_metrics(checkpoint, exports)
    figures = {f"shipped/{name}": value for name, value in metrics.items() if value is not None}
    # The highest step counts as the last, and a run's later version may be of an earlier step.
    logged = run.logged()
    step = max([checkpoint.step, *(logged.get(name, 0) for name in figures)])
    run.log([Point(name, value, step, time.time()) for name, value in figures.items()])
    run.set_tags(_HAS_MODEL)
    note_metric(run, metric := metric_of(checkpoint, metrics))

    origin = f"it is step {checkpoint.step} of the run {display_name(run.info())}"
    if metric and metric["value"] is not None:
        origin += f", with {metric['name']} {metric['value']:.4g} in validation"
    now = datetime.now(UTC).isoformat()
    context.outage_retry(tell, model, version, "Registered", now, origin)
