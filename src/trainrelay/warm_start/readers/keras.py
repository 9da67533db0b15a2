"""Keras's HDF5 files. Only their arrays are read: the model's description may hold code."""

import math
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from trainrelay.errors import DataError
from trainrelay.extras import require
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import base, limits
from trainrelay.warm_start.readers.base import FileHead, WeightsReader, to_tensor
from trainrelay.warm_start.weights import Weights

_ARCHIVED_WEIGHTS = "model.weights.h5"
_NOT_THE_MODEL = ("optimizer", "optimizer_weights", "metrics")
_ROLES = {
    **dict.fromkeys(("kernel", "weights", "gamma", "embeddings"), "weight"),
    **dict.fromkeys(("depthwise_kernel", "depthwise_weights"), "weight"),
    **dict.fromkeys(("biases", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# One separable layer is two convolutions in PyTorch.
_SEPARABLE_ROLES = {
    **dict.fromkeys(("depthwise_kernel", "depthwise_weights"), "depthwise.weight"),
    **dict.fromkeys(("pointwise_kernel", "pointwise_weights"), "pointwise.weight"),
    **dict.fromkeys(("bias", "biases"), "pointwise.bias"),
}


class KerasReader(WeightsReader):
    endings = (".h5", ".hdf5", ".keras")
    loads_whole_file = True
    zip_members = (_ARCHIVED_WEIGHTS,)

    def recognizes(self, head: FileHead) -> bool:
        return head.first_bytes.startswith((b"\x89HDF", base.ZIP_MAGIC))

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        if not base.is_zip(path):
            return _read_hdf5(path, path)
        with zipfile.ZipFile(path) as archive, archive.open(_ARCHIVED_WEIGHTS) as member:
            return _read_hdf5(member, path)


def _read_hdf5(source: Path | IO[bytes], path: Path) -> Weights:
    h5py = require("h5py", "keras")
    named: dict[str, Tensor] = {}
    numbered: dict[str, dict[int, Tensor]] = defaultdict(dict)
    datasets, sizes = {}, []

    def visit(name: str, node: Any) -> None:
        limits.check_depth(path, name.count("/") + 1)
        if not isinstance(node, h5py.Dataset) or name.partition("/")[0] in _NOT_THE_MODEL:
            return
        if node.external or node.is_virtual:
            raise DataError(f"refused {path}: {name} would be read from another file")
        datasets[name] = node
        # A chunk is unpacked whole, and may be larger than the array.
        items = max(math.prod(node.shape or ()), math.prod(node.chunks or ()))
        sizes.append(int(items * node.dtype.itemsize))

    with h5py.File(source, "r") as file:
        file.visititems(visit)
        limits.check_unpacked(path, sum(sizes))
        for name, dataset in datasets.items():
            if (tensor := _tensor(dataset)) is None:
                continue
            *layer, role = name.split("/")
            if layer[-1:] == ["vars"] and role.isdigit():
                numbered["/".join(layer[:-1])][int(role)] = tensor
            else:
                named["/".join([*_without_repeat(layer), role.removesuffix(":0")])] = tensor
        for group, variables in numbered.items():
            tensors = [variables[index] for index in sorted(variables)]
            for role, tensor in zip(_roles(tensors), tensors, strict=True):
                named["/".join([*_layer_names(file, group), role])] = tensor
    return from_variables(named)


def _tensor(dataset: Any) -> Tensor | None:
    if dataset.attrs.get("dtype") == "bfloat16":  # HDF5 has no such type, so Keras stores bytes
        return to_tensor(dataset[...].view("int16")).view(torch.bfloat16)
    return to_tensor(dataset[...]) if dataset.dtype.kind in "biufc" else None


def _without_repeat(groups: list[str]) -> list[str]:
    """The older format has `LAYER/[MODEL/]LAYER`, and a layer's name may contain slashes."""
    groups = [name for name in groups if name not in ("model_weights", "top_level_model_weights")]
    for length in range(len(groups) // 2, 0, -1):
        for start in range(length, len(groups) - length + 1):
            if groups[start : start + length] == groups[:length]:
                return groups[start:]
    return groups


def _layer_names(file: Any, group: str) -> list[str]:
    """Keras 3 files a layer under its attribute, or else under `layers/` and its class."""
    parts = group.split("/") if group else []
    names = []
    for depth, part in enumerate(parts):
        if depth and parts[depth - 1] == "layers":
            own = file.get("/".join([*parts[: depth + 1], "vars"]))
            names.append(part if own is None else str(own.attrs.get("name", part)))
        elif part != "layers":
            names.append(part)
    return names


def _roles(tensors: list[Tensor]) -> list[str]:
    """Keras 3 only numbers a layer's variables. Where their ranks do not tell, the numbers stay."""
    match [min(tensor.ndim, 3) for tensor in tensors]:
        case [1, 1, 1, 1]:
            return ["gamma", "beta", "moving_mean", "moving_variance"]
        case [3, 3] | [3, 3, 1]:
            return ["depthwise_kernel", "pointwise_kernel", "bias"][: len(tensors)]
        case [1 | 2 | 3] | [1 | 2 | 3, 1] | [3, 2]:
            return ["kernel", "bias"][: len(tensors)]
    return [str(index) for index in range(len(tensors))]


def from_variables(variables: dict[str, Tensor]) -> Weights:
    """Keras's or TensorFlow's variables, which are named `layer/role`, under PyTorch's names."""
    tensors = {}
    for name, tensor in variables.items():
        layer, slash, role = name.rpartition("/")
        separable = any(f"{layer}/pointwise_{end}" in variables for end in ("kernel", "weights"))
        role = (_SEPARABLE_ROLES if separable else _ROLES).get(role, role)
        key = f"{layer}{slash}{role}".replace("/", ".")
        tensors[name.replace("/", ".") if key in tensors else key] = tensor
    return Weights(tensors, layout="hwio")
