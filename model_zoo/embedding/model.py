"""A transformer, its pooling, and the layers after that, as sentence-transformers runs them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainrelay.model_zoo.embedding.saved_model import SavedModel, SavedModule
from trainrelay.model_zoo.hub_models import transformers


class TextEmbedder(nn.Module):
    """Warm start fills `transformer`. The few weights of `head` are read as it is built.

    `config` changes the transformer's configuration, such as its dropout.
    """

    def __init__(self, name: str, **config: Any) -> None:
        super().__init__()
        saved = SavedModel(name)
        (settings := saved.config).update({"use_cache": False, **config})
        # Of a model such as T5, only the encoder is used.
        is_listed = type(settings) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto = transformers.AutoModelForTextEncoding if is_listed else transformers.AutoModel
        self.transformer = auto.from_config(settings, dtype=torch.float32)
        self.pooling_modes, self.truncate_dim = saved.pooling_modes, saved.truncate_dim
        self.head = nn.Sequential(*(_build_layer(saved, each) for each in saved.head))
        self._no_split_modules = self.transformer._no_split_modules or None

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, pooling_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Rows are padded on the right. `pooling_mask` leaves a prompt's tokens out of the pool."""
        tokens = self.transformer(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask if pooling_mask is None else pooling_mask
        pooled = torch.cat([_pool(tokens, mask, mode) for mode in self.pooling_modes], dim=1)
        return {"embedding": self.head(pooled)[:, : self.truncate_dim]}


def _pool(tokens: Tensor, mask: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        seen = mask.cumsum(1)
        mask = mask * (seen == (1 if mode == "cls" else seen[:, -1:]))
    elif mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    weights = mask[..., None].to(torch.promote_types(tokens.dtype, torch.float32))
    total = weights.sum(1).clamp(min=1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Dense(nn.Module):
    def __init__(self, config: Mapping[str, Any], activation: nn.Module) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = activation
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output: Tensor = self.activation_function(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class _UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


def _build_layer(saved: SavedModel, module: SavedModule) -> nn.Module:
    config = saved.config_of(module)
    if module.kind == "Normalize":
        return _UnitLength()
    layer: nn.Module
    if module.kind == "LayerNorm":
        layer = nn.Sequential()
        layer.add_module("norm", nn.LayerNorm(config["dimension"]))
    else:
        path = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, path.rpartition(".")[2], None)
        if not (path.startswith("torch.nn.") and isinstance(activation, type)):
            raise saved.error(f"the activation of {module.folder} is {path}, which torch.nn lacks")
        layer = _Dense(config, activation())
    try:
        layer.load_state_dict(saved.weights_of(module))
    except RuntimeError as error:
        raise saved.error(f"the weights of {module.folder} do not fit it: {error}") from None
    return layer
