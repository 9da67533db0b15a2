"""An exponential moving average of the weights."""

import torch
from torch import nn

from trainrelay.recipe.schema import Ema


class MovingAverage:
    def __init__(self, model: nn.Module, twin: nn.Module, settings: Ema) -> None:
        self.model, self.settings = model, settings
        self.average = twin.eval()

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """`updates` counts this one. Buffers, such as batch statistics, are averaged too."""
        decay = self.settings.decay
        if self.settings.warmup:
            decay = min(decay, (1 + updates) / (10 + updates))
        moving: list[torch.Tensor] = []
        present: list[torch.Tensor] = []
        for old, new in zip(_tensors(self.average), _tensors(self.model), strict=True):
            if not old.is_floating_point():
                old.copy_(new)
            elif isinstance(new, nn.Parameter):  # a frozen one too: a hook may move it
                moving.append(old)
                present.append(new)
            else:
                # An infinite mask would turn NaN if it were averaged with itself.
                old.copy_(torch.where(old.isfinite(), old.lerp(new, 1 - decay), new))
        if moving:
            torch._foreach_lerp_(moving, present, 1 - decay)


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    """Those in the state_dict. Other buffers are caches, which may change shape."""
    saved = {id(each): each for each in module.state_dict(keep_vars=True).values()}
    return [each for each in saved.values() if isinstance(each, torch.Tensor)]
