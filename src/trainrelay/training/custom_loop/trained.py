"""The module that a function trained, which may hold more than the weights that it returns."""

from contextlib import suppress
from typing import Any

from torch import nn

from trainrelay.build import build_validation_data
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.stateful import unwrapped
from trainrelay.data.validation import ValidationData
from trainrelay.evaluation.evidence import Evidence, EvidenceRecorder, device_of
from trainrelay.evaluation.strategy import InferenceStrategy
from trainrelay.recipe.code.builder import Builder


def trained_module(model: nn.Module, given: nn.Module, returned: Any) -> nn.Module:
    """`given` is `run.model`. `model` is newly built, and stands in if no other is known."""
    module = unwrapped(returned) if isinstance(returned, nn.Module) else given
    if type(module) is not type(model) or _shapes(module) != _shapes(model):
        return model
    non_persistent.share_initial(module, model)
    return module


def evidence_of(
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
