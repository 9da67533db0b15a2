"""A transformers model as one step of generation: tokens and a cache in, logits and a cache out."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainrelay.artifact.decoder import STEP_INPUTS, Decoder, left_padded
from trainrelay.artifact.processor_runtime import Arrays
from trainrelay.artifact.schema import BATCH, TensorInfo, TensorSignature
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.generation.limits import context_of, window_of
from trainrelay.export.reference_model import ReferenceModel, to_numpy
from trainrelay.export.signature.signature import DynamicAxes
from trainrelay.extras import require

transformers = require("transformers", "text")

_KEYS_AND_VALUES = (
    transformers.cache_utils.DynamicLayer,
    transformers.cache_utils.DynamicSlidingWindowLayer,
)
_WITHOUT = "To export it without a cache, set export.generation: false and processor: null"


class _Names(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    returns: str = "tuple"


class CacheSignature:
    """The file's inputs and outputs. The model decides them, and the data has no part in it."""

    def __init__(self, reference: ReferenceModel) -> None:
        self.reference, model = reference, base_model(reference.model)
        config = model.config.get_text_config(decoder=True)
        self.context, self.window = context_of(config), window_of(config)
        # ONNX Runtime has few operations in bfloat16, so the file and its reference are float32.
        reference.model_on_device.float()
        vocabulary, cache = _probe(reference.model.float())
        shapes = [[BATCH, "tokens"], [BATCH, "total"], [BATCH, "tokens"], ["kept"]]
        self._inputs = [_info(n, "int64", s) for n, s in zip(STEP_INPUTS, shapes, strict=True)]
        self._outputs = [_info("logits", "float32", [BATCH, "kept", vocabulary])]
        for name, (_, heads, _, size) in cache.items():
            past, present = ([BATCH, heads, length, size] for length in ("past", "total"))
            self._inputs.append(_info(f"past_key_values.{name}", "float32", past))
            self._outputs.append(_info(f"present.{name}", "float32", present))
        inputs, outputs = ([s["name"] for s in side] for side in (self._inputs, self._outputs))
        self.interface = _Names(inputs, outputs)

    def as_json(self) -> TensorSignature:
        return {"inputs": self._inputs, "outputs": self._outputs}

    def input_axes(self) -> DynamicAxes:
        return list(map(_named_axes, self._inputs))

    def output_axes(self) -> DynamicAxes:
        return list(map(_named_axes, self._outputs))

    def example(self) -> tuple[Tensor, ...]:
        """Each axis that varies has a size of its own, above 1, so that no exporter fixes it."""
        tokens, mask = left_padded([[0] * 11, [0] * 7])
        specs: list[Any] = self._inputs[len(STEP_INPUTS) :]
        cache = [np.zeros((2, each["shape"][1], 6, each["shape"][3]), "float32") for each in specs]
        arrays = Decoder(list, self.as_json()).inputs(tokens[:, 6:], mask, cache, [1, 3, 4])
        return tuple(map(torch.from_numpy, arrays))


class CachedModel(nn.Module):
    """A layer with a sliding window keeps all of its keys here, and its mask hides the old ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        input_ids, attention_mask, position_ids, logits_to_keep, *past = inputs
        cache = transformers.DynamicCache()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            cache.layers.append(layer := transformers.cache_utils.DynamicLayer())
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache}
        logits = logits_at(self.model, logits_to_keep, input_ids=input_ids, use_cache=True, **given)
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def cached_module(model: Any, signature: CacheSignature) -> nn.Module:
    """An exporter matches the dynamic axes with the names of `forward`'s parameters."""

    def forward(self: CachedModel, *inputs: Tensor) -> tuple[Tensor, ...]:
        return CachedModel.forward(self, *inputs)

    names = ["self", *(name.replace(".", "_") for name in signature.interface.inputs)]
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module: nn.Module = type("Exported", (CachedModel,), {"forward": forward})(model)
    return module.eval()


def logits_at(model: Any, positions: Tensor, **inputs: Any) -> Tensor:
    """Most models can leave out the head, their largest layer, at the other positions."""
    if takes_logits_to_keep(model):
        return torch.as_tensor(model(**inputs, logits_to_keep=positions).logits)
    return torch.index_select(model(**inputs).logits, 1, positions)


def takes_logits_to_keep(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(base_model(model).forward).parameters


def base_model(model: Any) -> Any:
    """The transformers model itself. An adapter's layers stay in it."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_causal = isinstance(inner, transformers.GenerationMixin)
    if not is_causal or inner.config.is_encoder_decoder:
        problem = f"{type(inner).__name__} is no causal language model of transformers"
        raise CannotShip(f"{problem}, which export.generation needs", _WITHOUT)
    if inner is not model and model.active_peft_config.is_prompt_learning:
        raise CannotShip("an adapter that learns a prompt cannot be merged", "Use LoRA")
    return inner


def merged_copy(model: Any) -> Any:
    """The model that is exported. The gate compares its file with `model`, which stays unmerged."""
    # The copy shares the memory of the weights that no merge writes to.
    adapted = [each.base_layer for each in model.modules() if hasattr(each, "base_layer")]
    own = {id(each) for layer in adapted for each in layer.parameters()}
    shared = {id(p): nn.Parameter(p.data, False) for p in model.parameters() if id(p) not in own}
    merged = copy.deepcopy(model, shared)
    if hasattr(merged, "merge_and_unload"):
        merged = merged.merge_and_unload()
    for each in merged.modules():
        # Within the context these two are plain RoPE, but for a branch that no exporter takes.
        if getattr(each, "rope_type", None) in ("dynamic", "longrope"):
            each.rope_type = "default"
    return merged.eval()


def torch_decoder(reference: ReferenceModel) -> tuple[Callable[[Arrays], Arrays], TensorSignature]:
    """What stands in for the file in a trial, with the file's signature."""
    signature = CacheSignature(reference).as_json()
    module = CachedModel(base_model(reference.model_on_device))

    @torch.no_grad()
    def run(arrays: Arrays) -> Arrays:
        tensors = (torch.tensor(each, device=reference.device) for each in arrays)
        return list(map(to_numpy, module(*tensors)))

    return run, signature


@contextmanager
def plain_generation(model: Any) -> Iterator[None]:
    """Without the model's own settings for `generate`, such as an end token or a penalty."""
    inner = base_model(model)
    own, inner.generation_config = inner.generation_config, transformers.GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = own


@torch.no_grad()
def _probe(model: Any) -> tuple[int, dict[str, torch.Size]]:
    """The size of the vocabulary, and the shape of each tensor of the cache."""
    name = type(base_model(model)).__name__
    try:
        outputs = model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=True)
    except Exception as error:
        raise CannotShip(f"{name} fails with a cache: {last_line(error)}", _WITHOUT) from error
    layers = getattr(getattr(outputs, "cache", None), "layers", [])
    others = sorted({type(each).__name__ for each in layers if type(each) not in _KEYS_AND_VALUES})
    if others or not layers or any(each.keys is None or each.keys.ndim != 4 for each in layers):
        kinds = f" (it has {', '.join(others)})" if others else ""
        problem = f"the cache of {name} is not keys and values for each layer{kinds}"
        raise CannotShip(f"{problem}, and export.generation writes no other", _WITHOUT)
    return outputs.logits.shape[-1], {
        f"{number}.{kind}": tensor.shape
        for number, layer in enumerate(layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _info(name: str, dtype: str, shape: list[Any]) -> TensorInfo:
    return TensorInfo(name=name, dtype=dtype, shape=shape)


def _named_axes(spec: TensorInfo) -> dict[int, str]:
    return {axis: size for axis, size in enumerate(spec["shape"]) if isinstance(size, str)}
