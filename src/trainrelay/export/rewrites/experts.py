"""The mixture-of-experts layers of transformers, as one plain product for each expert."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# `transformers.integrations.moe.use_experts_implementation` gives these to every such layer.
_MARKS = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")


def fits(model: nn.Module, operations: Collection[str]) -> bool:
    return bool(_classes(model))


@contextmanager
def applied(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for each in _classes(model):
            stack.enter_context(patch.object(each, "forward", _forward))
        yield


def _classes(model: nn.Module) -> set[type]:
    return {type(each) for each in model.modules() if all(hasattr(each, name) for name in _MARKS)}


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Each expert sees only its own tokens.

    The `batched_mm` of transformers exports too, but copies an expert's weights for every token.
    """
    experts, per_token = top_k_index.reshape(-1), top_k_index.shape[1]
    slots = torch.arange(experts.shape[0], device=experts.device)
    tokens, up = slots // per_token, "gate_up_proj" if self.has_gate else "up_proj"
    answers = []
    for expert in range(len(self.down_proj)):
        own = tokens.index_select(0, (experts == expert).nonzero()[:, 0])
        hidden = _project(self, up, expert, hidden_states.index_select(0, own))
        hidden = self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden)
        answers.append(_project(self, "down_proj", expert, hidden))
    # The answers are listed by expert and then by slot, so this is where each slot's answer lies.
    places = (experts * experts.shape[0] + slots).argsort().argsort()
    by_slot = torch.cat(answers).index_select(0, places)
    if getattr(self, "has_post_expert_norm", False):
        by_slot = self._apply_post_expert_norm(by_slot, experts)
    weighted = by_slot * top_k_weights.reshape(-1, 1)
    return weighted.reshape(-1, per_token, weighted.shape[1]).sum(1).to(hidden_states.dtype)


def _project(layer: Any, name: str, expert: int, rows: Tensor) -> Tensor:
    weight = getattr(layer, name)[expert]
    bias = getattr(layer, f"{name}_bias")[expert] if layer.has_bias else None
    return F.linear(rows, weight.t() if layer.is_transposed else weight, bias)
