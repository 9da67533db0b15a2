"""Puts weights into a model: all that the recipe asks for, or nothing."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from trainrelay.checkpoint import non_persistent
from trainrelay.distributed.deferred import needed_rows
from trainrelay.errors import DataError, RecipeError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start import advice, keys
from trainrelay.warm_start.matching import match_keys
from trainrelay.warm_start.report import LoadReport, Shape, ShapeMismatch
from trainrelay.warm_start.transformers_names import with_current_names
from trainrelay.warm_start.weights import Weights, convert_layout


def load_into(model: nn.Module, weights: Weights, settings: WarmStartConfig) -> LoadReport:
    try:
        return _load_into(model, weights, settings)
    except RecipeError:
        renamed = with_current_names(weights, dict(model.named_modules()).get(settings.into))
        # The rest of a trainer's state would still have the old names.
        if renamed is None or settings.state:
            raise
    return _load_into(model, renamed, settings)


def _load_into(model: nn.Module, weights: Weights, settings: WarmStartConfig) -> LoadReport:
    own = model.state_dict(keep_vars=True)
    identity = {key: id(value) if isinstance(value, Tensor) else key for key, value in own.items()}
    found = match_keys(weights.tensors, identity, settings)
    if found.ambiguous:
        raise advice.ambiguous_keys(found, settings)

    layout = weights.layout or settings.layout
    values: dict[object, tuple[str, Any]] = {}
    other_shape = {}
    for key, source in found.sources.items():
        value = convert_layout(weights.tensors[source], layout, model, key)
        has, needs = _shape(source, value), _shape(key, own[key])
        if has == (1,) and needs == ():  # as PyTorch wrote scalars before 0.4
            has = needs
        if has is not None and needs is not None and has != needs:
            other_shape[key] = ShapeMismatch(source, has, needs)
            continue
        _check_values(source, value, own[key])
        first, earlier = values.setdefault(identity[key], (source, value))
        if first != source and earlier is not value and not torch.equal(earlier, value):
            raise RecipeError(
                f"warm_start: the file's {first} and {source} differ, but the model ties them; "
                "untie them, or set one aside:\n"
                f'warm_start:\n  rename: {{".{found.renamed[source]}.": ".unused."}}'
            )

    filled = {key: values[identity[key]] for key in own if identity[key] in values}
    # Other frameworks have no such counter, and it matters only where momentum is None.
    empty = [key for key in own if key not in filled and not key.endswith("num_batches_tracked")]
    wanted, used = set(found.wanted), set(found.sources.values())
    missing = [key for key in empty if key in wanted and key not in other_shape]
    report = LoadReport(
        loaded={key: found.sources.get(key, source) for key, (source, _) in filled.items()},
        other_shape=other_shape,
        missing=missing,
        outside=[key for key in empty if key not in wanted],
        unused=[key for key in weights.tensors if key not in used],
        idle_rules=found.idle_rules,
        layout=layout,
        allowed=[key for key in missing if _may_be_missing(key, settings)],
    )
    refused = [key for key in (*report.missing, *other_shape) if not _may_be_missing(key, settings)]
    if refused or not filled:
        in_file = {key: _shape(key, value) for key, value in weights.tensors.items()}
        in_model = {key: _shape(key, value) for key, value in own.items()}
        raise advice.unloaded_keys(refused, report, found, in_file, in_model, settings)
    assign(model, {key: value for key, (_, value) in filled.items()})
    return report


def load_buffers(model: nn.Module, weights: Weights, report: LoadReport) -> LoadReport:
    """After `load_into`, load the non-persistent buffers, and return the report with them added."""
    others = weights.tensors.keys() - weights.buffers.keys()
    sources = {key: name for name in weights.buffers if (key := _buffer_key(name, others, report))}
    values = {key: weights.buffers[name] for key, name in sources.items()}
    loaded = {key: sources[key] for key in non_persistent.load_weights(model, values)}
    unused = [name for name in report.unused if name not in loaded.values()]
    return replace(report, loaded=report.loaded | loaded, unused=unused)


def _buffer_key(name: str, others: Collection[str], report: LoadReport) -> str | None:
    """A buffer goes where the nearest weights around it went, and is left out if they were."""
    prefixes = (f"{module}." for module in reversed(keys.prefixes(name)[:-1]))
    prefix = next((each for each in prefixes if any(k.startswith(each) for k in others)), "")
    for key, source in report.loaded.items():
        if source.startswith(prefix) and key.endswith(rest := source.removeprefix(prefix)):
            return key.removesuffix(rest) + name.removeprefix(prefix)
    return None


def assign(model: nn.Module, values: Mapping[str, Any]) -> None:
    # The model's own dict carries the versions by which modules tell an old file from a new one.
    state = model.state_dict()
    state.update(values)
    model.load_state_dict(state)


def _shape(key: str, value: Any) -> Shape | None:
    """None where the module takes any shape."""
    if key.endswith("_extra_state") or not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    return tuple(value.shape)


def _check_values(source: str, value: Any, target: Any) -> None:
    if not isinstance(target, nn.Parameter) or not target.is_floating_point():
        return
    if not value.is_floating_point():
        raise DataError(
            f"warm_start: the file's {source} is {value.dtype}, but the model's is "
            f"{target.dtype}; start from weights that are not quantized"
        )
    if value.is_meta or needed_rows(value, target).isnan().any():
        content = "no values" if value.is_meta else "NaN"
        raise DataError(f"warm_start: the file's {source} holds {content}; start from another file")


def _may_be_missing(key: str, settings: WarmStartConfig) -> bool:
    names = (*keys.prefixes(key), *keys.prefixes(keys.without_wrappers(key)))
    return any(fnmatchcase(name, pattern) for name in names for pattern in settings.allow_missing)
