"""A recipe with `warm_start` and no `train`: its weights become the checkpoint at step 0."""

import logging

from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.save.saver import BackgroundSaver
from trainrelay.evaluation.evaluate import evaluate, figures
from trainrelay.evaluation.memory import within_memory
from trainrelay.evaluation.monitor import monitored
from trainrelay.recipe.code.builder import Builder
from trainrelay.runs.context import RunContext
from trainrelay.training import parts
from trainrelay.training.callbacks.metric_logger import MetricLogger
from trainrelay.warm_start.initialize import warm_start

log = logging.getLogger(__name__)


def save_imported(context: RunContext, builder: Builder, attempt: Attempt) -> None:
    recipe = builder.recipe
    assert recipe.warm_start is not None
    if recipe.warm_start.optional:
        raise builder.error(("warm_start", "optional"), " needs train, or nothing would be trained")
    device = parts.choose_device(builder)
    model = parts.build_model(builder)
    warm_start(context, recipe.warm_start, model)
    objective = parts.build_objective(builder, device)
    metrics = {}
    if monitor := monitored(builder):
        data, workers = parts.validation_data(builder), recipe.data.workers
        model.to(device)
        metrics = within_memory(
            data,
            recipe,
            lambda: evaluate(model, objective, data.batches(workers), device, recipe.seed),
        )
        log.info("validation %s", figures(metrics))
        curves = MetricLogger(context.run)
        curves.add(0, {f"val/{name}": value for name, value in metrics.items()})
        context.outage_retry(curves.flush)
    saver = BackgroundSaver(attempt, {"model": model}, "model")
    saver.save(CheckpointInfo(0, 0, finite(metrics), monitor, None), lambda _: None)
    saver.wait()
