"""Validates and saves what `train.function` returns, or better weights that it saved earlier."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from trainrelay.build import build_model, build_validation_data
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo, finite
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_manifest
from trainrelay.checkpoint.restore import load_state, read_weights
from trainrelay.checkpoint.stateful import unwrapped
from trainrelay.data.validation import ValidationData
from trainrelay.errors import Damaged, StateError
from trainrelay.evaluation.evaluator import Evaluator, InferenceStrategy
from trainrelay.evaluation.evidence import Evidence, EvidenceRecorder, device_of
from trainrelay.evaluation.monitor import get_metric
from trainrelay.evaluation.scores import format_metrics
from trainrelay.recipe.code.builder import Builder
from trainrelay.store.base import Files
from trainrelay.training.custom_loop.handle import MODEL, RETURNED, RunHandle

log = logging.getLogger(__name__)

# The function's own measure of a model may differ from trainrelay's by this share.
_AGREEMENT = 0.02


def save_result(builder: Builder, objective: Any, run: RunHandle, returned: Any) -> None:
    """The stage's last checkpoint: the weights that the function returned, or better ones."""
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
        recipe, is_last = builder.recipe, builder.stage.index == len(builder.loaded.stages) - 1
        if manager.best and recipe.compete and ("best" in recipe.export.checkpoints or not is_last):
            spare, info = build_model(builder).to(run.device), run._info(step, metrics)
            is_own = unwrapped(returned) is run.model
            if better := _find_better_weights(manager.attempt, info, spare, evaluator, is_own):
                saved_step, weights, metrics = better
                load_state({"model": model}, {"model": weights}, saved_step)
                log.info(
                    "the weights saved at step %d are better, and take their place: validation %s. "
                    "To ship what the function returns all the same, set compete: false",
                    *(saved_step, format_metrics(metrics)),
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


def _find_better_weights(
    attempt: Attempt,
    returned: CheckpointInfo,
    model: nn.Module,
    evaluator: Evaluator,
    returned_own: bool,
) -> tuple[int, Any, dict[str, float]] | None:
    """The step, state and metrics of the best saved weights, if they beat `returned`.

    Each is validated in `model`: the function's figures only say which checkpoints to look at.
    `returned_own` is whether the function returned `run.model`, and so has trained that one.
    """
    leader, winner = returned, None
    own = [each for each in attempt.candidates if each.stage == returned.stage]
    for checkpoint in policy.top(own, attempt.keep):
        for weights, is_trained in _weights_in(attempt.run.files, checkpoint, model, returned_own):
            try:
                load_state({"model": model}, {"model": weights}, checkpoint.step)
            except StateError:
                continue
            metrics = evaluator.evaluate(model)
            found = replace(returned, metrics=finite(metrics))
            if found.score is None or (leader.score is not None and found.score <= leader.score):
                continue
            # Another module that fits may be a teacher, unless it scores what was reported.
            if is_trained or math.isclose(found.score, checkpoint.score or 0, rel_tol=_AGREEMENT):
                leader, winner = found, (checkpoint.step, weights, metrics)
    return winner


def _weights_in(
    files: Files, checkpoint: Checkpoint, model: nn.Module, returned_own: bool
) -> Iterator[tuple[Any, bool]]:
    """Each state that has the keys of `model`, and whether it is surely the one that trained."""
    keys = list(model.state_dict())
    try:
        manifest = read_manifest(files, checkpoint.position)
        for name, tagged in manifest["state"].items():
            if isinstance(tagged, dict) and "$module" in tagged:
                is_trained = name == manifest["weights"] or (name == MODEL and returned_own)
                state = read_weights(files, checkpoint, name)
                yield from ((each, is_trained) for each in _parts_with(keys, state))
    except Damaged as damage:
        log.warning("step %d cannot compete, since it is damaged: %s", checkpoint.step, damage)


def _parts_with(keys: list[str], state: Mapping[str, Any]) -> Iterator[Any]:
    """A wrapper such as `AveragedModel` holds the model under a prefix."""
    for prefix in [key.removesuffix(first) for first in keys[:1] for key in state]:
        if all(prefix + key in state for key in keys):
            yield {key: state[prefix + key] for key in keys} if prefix else state
