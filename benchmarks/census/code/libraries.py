"""The libraries' own classes, with few and narrow layers and random weights."""

import pkgutil

from torch import nn

_TINY_TRANSFORMER = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_labels": 3,
}


def from_torchvision(name, **args):
    create = pkgutil.resolve_name(f"torchvision.models:{name}")
    return _with_random_head(create(num_classes=3, **args))


def _with_random_head(model):
    for layer in model.modules():
        # Some heads start at zero, which any file would match.
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    return model


def from_timm(name, **args):
    import timm

    return _with_random_head(getattr(timm.models, name)(num_classes=3, **args))


def from_transformers(name, **args):
    """An argument that is null leaves that setting as the model has it."""
    import transformers

    model_class = getattr(transformers, name)
    settings = {
        key: value for key, value in (_TINY_TRANSFORMER | args).items() if value is not None
    }
    return model_class(model_class.config_class(**settings))
