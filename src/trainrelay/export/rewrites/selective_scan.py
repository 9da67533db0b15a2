"""The state-space scan of transformers' Mamba layers, as a loop that a trace does not unroll."""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainrelay import torch_compat

# Each model that has such layers defines this function in its own module.
_FUNCTION = "mamba_scan_forward"


def fits(model: nn.Module, operations: Collection[str]) -> bool:
    return bool(_modules(model))


@contextmanager
def applied(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for each in _modules(model):
            stack.enter_context(patch.object(each, _FUNCTION, _scan_forward))
        yield


def _modules(model: nn.Module) -> set[ModuleType]:
    found = (sys.modules.get(type(each).__module__) for each in model.modules())
    return {each for each in found if each and hasattr(each, _FUNCTION)}


def _scan_forward(
    mixer: Any, inputs: Tensor, step: Tensor, B: Tensor, C: Tensor, gate: Tensor, *_: Any, **__: Any
) -> Tensor:
    """A whole sequence from an empty state. The cache, which no file returns, is left alone."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise NotImplementedError("only a trace keeps the loop of a state-space scan")
    bias = mixer.dt_proj.bias
    step = F.softplus(step if bias is None else step + bias[:, None])
    by_time = step.permute(2, 0, 1), (step * inputs).permute(2, 0, 1), B.transpose(0, 1)
    scanned = torch_compat.jit_script(_scan)(*by_time, C.transpose(0, 1), -mixer.A_log.exp())
    outputs: Tensor = scanned.permute(1, 2, 0) + inputs * mixer.D[:, None]
    return outputs * F.silu(gate)


def _scan(step: Tensor, inputs: Tensor, B: Tensor, C: Tensor, A: Tensor) -> Tensor:
    state, outputs = torch.zeros_like(step[0].unsqueeze(2) * A), []
    for index in range(step.size(0)):
        decay = (step[index].unsqueeze(2) * A).exp()
        state = decay * state + inputs[index].unsqueeze(2) * B[index].unsqueeze(1)
        outputs.append((state * C[index].unsqueeze(1)).sum(2))
    return torch.stack(outputs)
