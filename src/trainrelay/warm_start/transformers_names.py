"""transformers renames the keys of its older files as it loads them, and warm start does too."""

import sys
from dataclasses import replace

from torch import nn

from trainrelay.warm_start.weights import Weights


def with_current_names(weights: Weights, module: nn.Module | None) -> Weights | None:
    """None if `module` is not one of transformers' models, or if no key has a newer name."""
    library = sys.modules.get("transformers.modeling_utils")
    if not (library and isinstance(module, library.PreTrainedModel)):
        return None
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    tensors = {rename_source_key(k, renamings, [])[0]: each for k, each in weights.tensors.items()}
    return None if tensors.keys() == weights.tensors.keys() else replace(weights, tensors=tensors)
