"""A recipe with `warm_start` and no `train`: its weights become the checkpoint at step 0."""

import logging

from trainrelay.build import build_model, build_objective, build_validation_data
from trainrelay.checkpoint.format.manifest import CheckpointInfo, finite
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import format_metrics
from trainrelay.evaluation.strategy import InferenceStrategy
from trainrelay.recipe.code.builder import Builder
from trainrelay.runs.context import RunContext
from trainrelay.training.callbacks.metric_logger import MetricLogger
from trainrelay.training.device import choose_device
from trainrelay.warm_start.initialize import warm_start

log = logging.getLogger(__name__)


def import_weights(context: RunContext, builder: Builder, manager: CheckpointManager) -> None:
    recipe = builder.recipe
    assert recipe.warm_start is not None
    if recipe.warm_start.optional:
        raise builder.error(("warm_start", "optional"), " needs train, or nothing would be trained")
    device = choose_device(builder)
    model = build_model(builder)
    warm_start(context, recipe.warm_start, model)
    objective = build_objective(builder.with_values(model=model), device)
    metrics = {}
    if monitor := resolve_monitor(builder, objective):
        data, workers = build_validation_data(builder), recipe.data.workers
        evaluator = Evaluator(recipe, data, objective, InferenceStrategy(device), workers)
        metrics = evaluator.evaluate(model.to(device))
        log.info("validation %s", format_metrics(metrics))
        metric_logger = MetricLogger(context.run)
        metric_logger.add(0, {f"val/{name}": value for name, value in metrics.items()})
        context.outage_retry(metric_logger.flush)
    manager.track({"model": model}, "model", finite=[])
    manager.save(CheckpointInfo(0, 0, finite(metrics), monitor, None))
    manager.wait()
