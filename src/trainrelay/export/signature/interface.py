"""The model as a file sees it: named tensors in, named tensors out."""

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainrelay import tree
from trainrelay.errors import RecipeError
from trainrelay.export.errors import CannotShip
from trainrelay.export.gate.compare import Array
from trainrelay.recipe.schema import ExportConfig

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Returns = Literal["tensor", "tuple", "dict"]
Watch = Callable[[Sequence[Tensor]], AbstractContextManager[Any]]
"""Is given the inputs, and wraps the forward pass."""


def unwatched(_: Sequence[Tensor]) -> AbstractContextManager[Any]:
    return nullcontext()


@torch.no_grad()
def call(model: Callable[..., Any], inputs: Inputs, watch: Watch = unwatched) -> Any:
    """Copies go in and come out: a model may write to its inputs, or answer in its own buffer."""
    args, kwargs = copies = tree.map_tensors(torch.clone, inputs)
    with watch(tree.tensors(copies)):
        outputs = model(*args, **kwargs)
    return tree.map_tensors(torch.clone, outputs)


def as_array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def constants(nested: Any) -> dict[tree.KeyPath, str]:
    """What is no tensor in inputs or outputs. A file has no place for it."""
    others = [pair for pair in tree.leaves(nested) if not isinstance(pair[1], Tensor | None)]
    return {path: repr(leaf) for path, leaf in others}


class FlatInterface:
    def __init__(
        self, model: nn.Module, inputs: Inputs, outputs: Any, settings: ExportConfig
    ) -> None:
        self.model = model
        parameters = inspect.signature(model.forward).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

        def input_name(path: tree.KeyPath) -> tree.KeyPath:
            _, key, *rest = path
            if path[0] == 0:
                key = positional[key] if key < len(positional) else f"input_{key}"
            return (key, *rest)

        found = [input_name(path) for path in _tensor_paths(inputs)]
        self.inputs = _names(found, settings.input_names, "input", ())
        self.outputs = _names(_tensor_paths(outputs), settings.output_names, "output", self.inputs)
        self.left_out = ["_".join(map(str, path)) for path in constants(outputs)]
        sequence = isinstance(outputs, list | tuple) and all(type(o) is Tensor for o in outputs)
        self.returns: Returns = (
            "tensor" if isinstance(outputs, Tensor) else "tuple" if sequence else "dict"
        )

    def flat(
        self,
        example: Inputs,
        returns: Returns = "tuple",
        watch: Watch = unwatched,
        model: Any = None,
        extra: Callable[[], Iterable[Tensor]] = tuple,
    ) -> nn.Module:
        """A module with this interface. What is no tensor in `example` is fixed as it is there."""
        names = self.outputs

        def forward(self: Any, *tensors: Tensor) -> Any:
            args, kwargs = tree.with_tensors(example, tensors)
            with watch(tensors):
                outputs = tree.tensors(self.model(*args, **kwargs))
            if returns == "dict":
                return dict(zip(names, outputs, strict=True))
            return outputs[0] if returns == "tensor" else (*outputs, *extra())

        # The exporters take the names of a file's arguments from here.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in ("self", *self.inputs)]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        module: nn.Module = type("Exported", (nn.Module,), {"forward": forward})()
        module.model = self.model if model is None else model
        return module.eval()


def _tensor_paths(nested: Any) -> list[tree.KeyPath]:
    return [path for path, leaf in tree.leaves(nested) if isinstance(leaf, Tensor)]


def _names(
    paths: list[tree.KeyPath], given: list[str] | None, kind: str, taken: Sequence[str]
) -> list[str]:
    if not paths:
        raise CannotShip(f"the model has no tensor among its {kind}s")
    # The one item of a list, such as a detector's one image, needs no number.
    paths = [_without_lone_indices(path, paths) for path in paths]
    names: list[str] = []
    for path in paths:
        name = re.sub(r"\W", "_", "_".join(map(str, path)), flags=re.ASCII)
        name = name if name.isidentifier() else f"{kind}_{name}".rstrip("_")
        while name in (*names, *taken, "self") or keyword.iskeyword(name):
            name += f"_{kind}"
        names.append(name)
    if given is None:
        return names
    plain = all(n.isidentifier() and n.isascii() and not keyword.iskeyword(n) for n in given)
    if len({*given} - {*taken, "self"}) != len(names) or len(given) != len(names) or not plain:
        raise RecipeError(
            f"export.{kind}_names should be {len(names)} different identifiers, "
            f"in place of {', '.join(names)}"
        )
    return given


def _without_lone_indices(path: tree.KeyPath, paths: list[tree.KeyPath]) -> tree.KeyPath:
    def lone(depth: int) -> bool:
        siblings = {other[depth] for other in paths if other[:depth] == path[:depth]}
        return siblings == {0}

    return tuple(key for depth, key in enumerate(path) if not lone(depth))
