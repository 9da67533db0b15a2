"""Learning rates: by layer, and over time."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainrelay.errors import RecipeError, suggestion

# The outermost module like `blocks.3`, or in a model with none, like `denseblock3` or `Mixed_5b`.
_NUMBERED_MODULES = (re.compile(r"(?:[^.]+\.)*?\d+(?=\.)"), re.compile(r"\D*\d[^.]*(?=\.)"))
_LEARNED_TOKEN = re.compile(r"(_token|_tokens|pos_embed|position_embeddings|_bias_table)$")


class WarmupCosine(torch.optim.lr_scheduler.LRScheduler):
    """A linear rise to each group's rate, then half a cosine down to `final` times that rate.

    `warmup` is a number of steps, or below 1 a share of `total_steps`.
    """

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup: float = 0.05, final: float = 0.0
    ) -> None:
        if warmup < 0 or not 0 <= final <= 1:
            raise RecipeError(
                f"WarmupCosine needs warmup of 0 or more and final from 0 to 1, not "
                f"warmup={warmup} and final={final}"
            )
        self.total_steps = total_steps
        self.warmup_steps = round(warmup * total_steps if warmup < 1 else warmup)
        self.final = final
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step, warmup = self.last_epoch, self.warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            progress = min(1.0, (step - warmup) / max(1, self.total_steps - warmup))
            factor = self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2
        return [rate * factor for rate in self.base_lrs]


def grouped(
    model: nn.Module,
    lr: float,
    weight_decay: float = 0.05,
    layer_decay: float = 1.0,
    layers: Sequence[str] | None = None,
    optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
    **args: Any,
) -> Optimizer:
    """An optimizer with no weight decay on norms, biases and learned tokens.

    The head learns at `lr`, and each layer at `layer_decay` times the rate of the one after it.
    """
    if not 0 < layer_decay <= 1:
        raise RecipeError(f"layer_decay must be above 0 and at most 1, not {layer_decay}")
    parameters = dict(model.named_parameters())
    depths = _depths(list(parameters), layers) if layer_decay < 1 else {}
    # These are the norms whose parameters may have several axes.
    modules = [each for each in model.modules() if isinstance(each, nn.LayerNorm | nn.RMSNorm)]
    norms = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            exempt = parameter.ndim < 2 or parameter in norms or bool(_LEARNED_TOKEN.search(name))
            groups[depths.get(name, 0), exempt].append(parameter)
    if not groups:
        raise RecipeError("the model has no parameter to train; take something off train.freeze")
    # The rate is set on the group itself, because torch's schedulers ignore an `lr_scale`.
    settings = []
    for (depth, exempt), members in sorted(groups.items()):
        decay = 0.0 if exempt else weight_decay
        settings.append({"params": members, "lr": lr * layer_decay**depth, "weight_decay": decay})
    return optimizer(settings, lr=lr, **args)


def _depths(names: list[str], layers: Sequence[str] | None) -> dict[str, int]:
    """How many layers each parameter lies below the head, which is all after the last layer."""
    layers = layers or _numbered_layers(names)
    depths = {}
    for index, layer in enumerate(layers):
        inside = [name for name in names if f"{name}.".startswith(f"{layer}.")]
        if not inside:
            modules = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise RecipeError(f"the model has no layer {layer!r}{suggestion(layer, modules)}")
        depths.update(dict.fromkeys(inside, len(layers) - index))
    last = max(position for position, name in enumerate(names) if name in depths)
    depth = len(layers) + 1
    for name in names[:last]:
        depth = depths.setdefault(name, depth)
    return depths


def _numbered_layers(names: list[str]) -> list[str]:
    for pattern in _NUMBERED_MODULES:
        layers = list(dict.fromkeys(found[0] for found in map(pattern.match, names) if found))
        # The last module of a plain nn.Sequential is its head.
        if layers := [layer for layer in layers if not names[-1].startswith(f"{layer}.")]:
            return layers
    raise RecipeError(
        "layer_decay found no numbered modules in the model; list its layers, from input to "
        "output, in the optimizer's `layers`"
    )
