"""The last checkpoint of a function's stage: the weights that it returned, or better ones."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from trainrelay.build import build_model, build_validation_data
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.restore import load_state
from trainrelay.checkpoint.stateful import unwrapped
from trainrelay.data.validation import ValidationData
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.evaluation.evidence import Evidence, EvidenceRecorder, device_of
from trainrelay.evaluation.monitor import get_metric
from trainrelay.evaluation.scores import format_metrics
from trainrelay.evaluation.strategy import InferenceStrategy
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.custom_loop.best_weights import find_better_weights
from trainrelay.training.custom_loop.handle import RETURNED, RunHandle

log = logging.getLogger(__name__)


def save_result(builder: Builder, objective: Any, run: RunHandle, returned: Any) -> None:
    manager, step = run._manager, max(run._logged_step, run.step + 1)
    model = build_model(builder).to(run.device)  # A new one, built as an export will build it.
    manager.track({"model": model, RETURNED: nn.Module()}, "model", run._curves.flush)
    _load_returned(builder, model, returned)
    trained = _trained_module(model, run.model, returned)
    data, metrics = None, {}
    if run._monitor:
        data = build_validation_data(builder)
        evaluator = Evaluator(builder.recipe, data, objective, InferenceStrategy(run.device))
        metrics = evaluator.evaluate(model)
        get_metric(builder, metrics, run._monitor["metric"], ("monitor", "metric"))
        log.info("the returned weights: validation %s", format_metrics(metrics))
        if manager.best and _saves_compete(builder):
            spare, info = build_model(builder).to(run.device), run._info(step, metrics)
            is_own = unwrapped(returned) is run.model
            if saved := find_better_weights(manager.attempt, info, spare, evaluator, is_own):
                load_state({"model": model}, {"model": saved.weights}, saved.step)
                metrics = saved.metrics
                log.info(
                    "the weights saved at step %d are better, and take their place: validation %s. "
                    "To ship what the function returns all the same, set compete: false",
                    *(saved.step, format_metrics(metrics)),
                )
        run.log(step, {f"val/{name}": value for name, value in metrics.items()})
    # It names no best, since trainrelay's figures and the function's own may not compare.
    info = run._info(step, metrics)
    manager.save(info, lambda: _record_evidence(builder, model, objective, trained, data))
    manager.wait()
    manager.stop_if_requested()


def _load_returned(builder: Builder, model: nn.Module, returned: Any) -> None:
    path = "train", "function"
    weights = unwrapped(returned).state_dict() if isinstance(returned, nn.Module) else returned
    if not isinstance(weights, Mapping):
        found = "nothing" if returned is None else f"a {type(returned).__name__}"
        raise builder.error(path, f" returned {found}; return the model, or its state_dict")
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        problem = f" returned weights that do not fit the recipe's model. {str(error)[:1500]}"
        raise builder.error(path, problem) from None


def _saves_compete(builder: Builder) -> bool:
    recipe, is_last = builder.recipe, builder.stage.index == len(builder.loaded.stages) - 1
    return recipe.compete and not (is_last and "best" not in recipe.export.checkpoints)


def _trained_module(model: nn.Module, given: nn.Module, returned: Any) -> nn.Module:
    """The module that trained, or else the new `model`, which gets its non-persistent buffers."""
    module = unwrapped(returned) if isinstance(returned, nn.Module) else given
    if type(module) is not type(model) or _shapes(module) != _shapes(model):
        return model
    non_persistent.share_initial(module, model)
    if module is not model:
        non_persistent.copy_buffers(model, module)
    return module


def _record_evidence(
    builder: Builder,
    model: nn.Module,
    objective: Any,
    trained: nn.Module,
    data: ValidationData | None,
) -> Evidence | None:
    """What `trained` answers once it has the weights that `model` is stored with."""
    if trained is not model:
        non_persistent.load(trained, non_persistent.state_dict_of(model))
    if data is None and builder.recipe.export.formats:
        with suppress(Exception):  # A function need not use the recipe's data.
            data = build_validation_data(builder, "train")
    strategy = InferenceStrategy(device_of(model))
    return EvidenceRecorder(builder.recipe, data, objective, model, strategy).record(trained)


def _shapes(module: nn.Module) -> dict[str, Any]:
    """A weight that the function has freed, or moved to the meta device, has none."""
    return {
        key: None if getattr(value, "is_meta", False) else getattr(value, "shape", None)
        for key, value in module.state_dict().items()
    }
