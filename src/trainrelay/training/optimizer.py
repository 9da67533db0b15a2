"""Chooses the parameters that train, and builds their optimizer."""

from typing import Any

import torch
from torch import nn

from trainrelay.build import build_seeded
from trainrelay.distributed.dtensor import distribute_like, is_distributed
from trainrelay.errors import suggestion
from trainrelay.recipe.code.builder import Builder


def freeze(builder: Builder, model: nn.Module) -> None:
    """A frozen module also stays in eval mode, so that its batch statistics do not move."""
    modules = dict(model.named_modules(remove_duplicate=False))
    known = modules | dict(model.named_parameters(remove_duplicate=False))
    for index, name in enumerate(builder.recipe.train.freeze):
        if name not in known:
            hint = suggestion(name, known) or suggestion(name, dict(model.named_children()))
            raise builder.error(("train", "freeze", index), f": the model has no {name}{hint}")
        known[name].requires_grad_(False)
        if name in modules:
            modules[name].eval()


def build_optimizer(builder: Builder, model: nn.Module) -> torch.optim.Optimizer:
    trainable = [each for each in model.parameters() if each.requires_grad]
    if not trainable and builder.recipe.train.freeze:
        raise builder.error(("train", "freeze"), " leaves the model no parameter to train")
    if not trainable:
        raise builder.error(("model",), " has no parameter to train: none requires a gradient")
    optimizer = build_seeded(builder, "train", "optimizer", first=trainable)
    if not isinstance(optimizer, torch.optim.Optimizer):
        problem = f" should give a torch.optim.Optimizer, not {type(optimizer).__name__}"
        raise builder.error(("train", "optimizer"), problem)
    optimizer.register_load_state_dict_post_hook(_lay_out_as_parameters)
    return optimizer


def optimized_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def clear_gradients(optimizer: torch.optim.Optimizer) -> None:
    """torch's own `zero_grad` spends most of its time on its profiler and compiler."""
    if getattr(optimizer.zero_grad, "__func__", None) is not torch.optim.Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _lay_out_as_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Stored state is contiguous. A fused optimizer would misread it beside channels_last."""
    parameter: Any
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            fits = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if fits and is_distributed(parameter) and not is_distributed(value):
                # A hook added this parameter to the optimizer only during the restore.
                state[name] = distribute_like(value, parameter)
            elif fits and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
