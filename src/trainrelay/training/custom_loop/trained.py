"""The module that a function trained, which may hold more than the weights that it returns."""

from contextlib import suppress
from typing import Any

from torch import nn

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.stateful import unwrapped
from trainrelay.evaluation.evaluate import ValidationData
from trainrelay.evaluation.evidence import Evidence, Recorder, device_of
from trainrelay.recipe.code.builder import Builder
from trainrelay.training import parts
from trainrelay.training.strategies.base import Strategy


def trained_module(model: nn.Module, given: nn.Module, returned: Any) -> nn.Module:
    """`given` is `run.model`. `model` is newly built, and stands in if no other is known."""
    module = unwrapped(returned) if isinstance(returned, nn.Module) else given
    if type(module) is not type(model) or _shapes(module) != _shapes(model):
        return model
    non_persistent.share_initial(module, model)
    return module


def evidence_of(
    builder: Builder, model: nn.Module, trained: nn.Module, data: ValidationData | None
) -> Evidence | None:
    """What `trained` answers once it has the weights that `model` is stored with."""
    if trained is not model:
        non_persistent.load(trained, non_persistent.state_dict_of(model))
    if data is None and builder.recipe.export.formats:
        with suppress(Exception):  # A function need not use the recipe's data.
            data = parts.validation_data(builder, "train")
    objective, strategy = builder.values["objective"], Strategy(device_of(model))
    return Recorder(builder.recipe, data, objective, model, strategy).record(trained)


def _shapes(module: nn.Module) -> dict[str, Any]:
    """A weight that the function has freed, or moved to the meta device, has none."""
    return {
        key: None if getattr(value, "is_meta", False) else getattr(value, "shape", None)
        for key, value in module.state_dict().items()
    }
