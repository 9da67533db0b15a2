"""The model as a file sees it: named tensors in, named tensors out."""

import inspect
import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainrelay import tree
from trainrelay.errors import RecipeError
from trainrelay.export.errors import CannotShip
from trainrelay.export.reference_model import Inputs, Watcher
from trainrelay.recipe.schema import ExportConfig


def non_tensors(nested: Any) -> dict[tree.KeyPath, str]:
    """The values among inputs or outputs that are not tensors. A file has no place for them."""
    others = [pair for pair in tree.leaves(nested) if not isinstance(pair[1], Tensor | None)]
    return {path: repr(leaf) for path, leaf in others}


class FlatInterface:
    def __init__(
        self, model: nn.Module, inputs: Inputs, outputs: Any, settings: ExportConfig
    ) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

        def input_name(path: tree.KeyPath) -> tree.KeyPath:
            _, key, *rest = path
            if path[0] == 0:
                key = positional[key] if key < len(positional) else f"input_{key}"
            return (key, *rest)

        ins, outs = list(map(input_name, _tensor_paths(inputs))), _tensor_paths(outputs)
        self.inputs = _choose_names(ins, settings.input_names, "input", ())
        self.outputs = _choose_names(outs, settings.output_names, "output", self.inputs)
        self.left_out = ["_".join(map(str, path)) for path in non_tensors(outputs)]
        sequence = isinstance(outputs, list | tuple) and all(type(o) is Tensor for o in outputs)
        self.returns = "tensor" if isinstance(outputs, Tensor) else "tuple" if sequence else "dict"

    def wrap(
        self,
        model: nn.Module,
        example: Inputs,
        as_tuple: bool,
        watcher: Watcher,
        extra_outputs: Mapping[Any, Tensor] | None,
    ) -> nn.Module:
        """`model` behind this interface. Inputs that are not tensors stay as in `example`."""
        names, returns = self.outputs, "tuple" if as_tuple else self.returns

        def forward(self: Any, *tensors: Tensor) -> Any:
            args, kwargs = tree.with_tensors(example, tensors)
            with watcher(tensors):
                outputs = tree.tensors(self.model(*args, **kwargs))
            if returns == "dict":
                return dict(zip(names, outputs, strict=True))
            extra = extra_outputs.values() if extra_outputs else ()
            return outputs[0] if returns == "tensor" else (*outputs, *extra)

        # The exporters take the names of a file's arguments from here.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in ("self", *self.inputs)]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        module: nn.Module = type("Exported", (nn.Module,), {"forward": forward})()
        module.model = model
        return module.eval()


def _tensor_paths(nested: Any) -> list[tree.KeyPath]:
    return [path for path, leaf in tree.leaves(nested) if isinstance(leaf, Tensor)]


def _choose_names(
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
    return tuple(
        key
        for depth, key in enumerate(path)
        if {other[depth] for other in paths if other[:depth] == path[:depth]} != {0}
    )
