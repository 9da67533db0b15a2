"""A causal model of transformers, with an adapter of peft's. Warm start fills its weights."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.extras import require
from trainrelay.model_zoo._readers.files import as_path
from trainrelay.model_zoo.hub_models import load_pretrained
from trainrelay.runs.pinned import hub

transformers = require("transformers", "text")
peft = require("peft", "text")

ADAPTER_FOLDER = "adapter"

# Other values derive the adapter from the base model's weights, which are random when it is made.
_ALLOWED: dict[str, list[Any]] = {
    "use_dora": [False],
    "init_lora_weights": [True, False, "gaussian", "orthogonal"],
}


def causal_lm(
    name: str,
    lora: Mapping[str, Any] | None = None,
    gradient_checkpointing: bool = False,
    **config: Any,
) -> nn.Module:
    """`lora` has the arguments of peft's LoraConfig. Without it, every weight trains."""
    settings = load_pretrained(transformers.AutoConfig, name, **config)
    _check_causal(name, settings)
    settings.get_text_config().use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    trained: nn.Module = model if lora is None else _with_adapter(model, lora)
    if gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
        # Only the reentrant kind needs this hook, and it cannot be exported.
        model.disable_input_require_grads()
    return trained


def save_adapter(folder: str | Path, model: Any) -> None:
    """For a recipe's `files`: what `PeftModel.from_pretrained` loads, if there is an adapter."""
    if not isinstance(model, peft.PeftModel):
        return
    model.save_pretrained(target := Path(folder) / ADAPTER_FOLDER, save_embedding_layers=False)
    (target / "README.md").unlink()
    settings = copy.copy(model.active_peft_config)
    settings.inference_mode = True
    # A set's order differs from one process to the next, and a retry must write the same file.
    for name, value in vars(settings).items():
        if isinstance(value, set):
            setattr(settings, name, sorted(value))
    if as_path(base := settings.base_model_name_or_path).is_dir():
        settings.base_model_name_or_path = None
    elif hub.pins:
        settings.revision = hub.pins.get(f"{base}@main")
    settings.save_pretrained(target)


def _check_causal(name: str, settings: Any) -> None:
    """transformers gives BERT a causal head too, and it would learn to read the next token off."""
    kind = type(settings)
    sees_ahead = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        settings, "is_decoder", False
    )
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if sees_ahead or settings.is_encoder_decoder or not is_causal:
        raise DataError(
            f"{name} is a {settings.model_type} model, which is no causal language model; "
            "name one such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )


def _with_adapter(model: nn.Module, lora: Mapping[str, Any]) -> Any:
    known = [each.name for each in fields(peft.LoraConfig)]
    for key in lora:
        if key not in known:
            raise RecipeError(f"model.args.lora has no setting {key!r}{suggestion(key, known)}")
        if key in _ALLOWED and lora[key] not in _ALLOWED[key]:
            raise RecipeError(
                f"model.args.lora.{key}={lora[key]} makes the adapter from the base model's "
                "weights, and warm start loads those later; leave it out"
            )
    defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    with warnings.catch_warnings():
        # peft itself corrects this setting for GPT-2's layers.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        try:
            return peft.get_peft_model(model, peft.LoraConfig(**defaults | dict(lora)))
        except ValueError as error:
            raise RecipeError(f"model.args.lora: {error}") from None
