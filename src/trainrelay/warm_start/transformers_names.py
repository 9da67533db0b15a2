"""transformers changes some tensors as it loads a file, and peft moves some. So does warm start."""

import copy
import re
import sys
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainrelay.warm_start.weights import Weights

_ADAPTER_LEVEL = re.compile(r"\b(?:base_layer|original_module|modules_to_save\.\w+)\.")


def with_current_names(weights: Weights, module: nn.Module | None) -> Weights | None:
    """None if `module` is not one of transformers' models, or if no key has another name in it."""
    library, peft = sys.modules.get("transformers.modeling_utils"), sys.modules.get("peft")
    wrapper: Any = module if peft and isinstance(module, peft.PeftModel) else None
    base = module if wrapper is None else wrapper.get_base_model()
    if not (library and isinstance(base, library.PreTrainedModel)):
        return None
    tensors = _as_transformers_loads(weights.tensors, base)
    if wrapper is not None:
        tensors = _under_adapter(tensors, wrapper, base)
    return None if tensors.keys() == weights.tensors.keys() else replace(weights, tensors=tensors)


def _as_transformers_loads(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Older files have other names, and a mixture of experts has a tensor for each expert."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    targets = {key: rename_source_key(key, renamings, converters) for key in tensors}
    if not any(pattern for _, pattern in targets.values()):
        return {targets[key][0]: each for key, each in tensors.items()}
    loaded, found = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=dict(tensors),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # It fills these with random values, and warm start must know that the file lacks them.
    lacking = {*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])}
    return {key: each for key, each in loaded.state_dict().items() if key not in lacking}


def _under_adapter(tensors: dict[str, Tensor], wrapper: nn.Module, base: Any) -> dict[str, Tensor]:
    prefix = next(name for name, each in wrapper.named_modules() if each is base)
    sources = {}
    for key in base.state_dict():
        plain = _ADAPTER_LEVEL.sub("", key)
        # A file of the model without its head has one level less.
        for name in (plain.removeprefix(f"{base.base_model_prefix}."), plain):
            if name in tensors:
                sources[f"{prefix}.{key}"] = name
    used = set(sources.values())
    others = {name: each for name, each in tensors.items() if name not in used}
    return others | {key: tensors[name] for key, name in sources.items()}
