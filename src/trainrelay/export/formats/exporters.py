"""The ways to write each format, in the order in which they are tried."""

import io
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn

from trainrelay import tree
from trainrelay.artifact.runtime import Runner, onnx_runner
from trainrelay.export import compat
from trainrelay.export.formats import onnx_file
from trainrelay.export.signature.interface import call
from trainrelay.export.signature.signature import Signature

FILES = {"onnx": "model.onnx", "torchscript": "model.pt", "pt2": "model.pt2"}

Example = tuple[Tensor, ...]


@dataclass(frozen=True)
class Exporter:
    name: str
    write: Callable[[nn.Module, Example, Signature, Path], None]
    traces: bool = False
    """Whether it silently keeps the one path that the example takes through the Python code."""
    scripts: bool = False
    """Whether the model is compiled from its source first, which keeps its control flow."""


def load(format: str, path: Path, signature: Signature, provider: str) -> list[Runner]:
    """The file as its consumer loads it, and for ONNX also without graph optimisation."""
    if format == "onnx":
        names = signature.served.inputs
        return [onnx_runner(path, names, provider, optimise) for optimise in (True, False)]
    if format == "pt2":
        with path.open("rb") as file:
            module = torch.export.load(file).module()
    else:
        module = compat.load(path)

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        return tree.tensors(call(module, (tuple(inputs), {})))

    return [run]


def _onnx_dynamo(module: nn.Module, example: Example, signature: Signature, path: Path) -> None:
    axes = tuple(each or None for each in signature.input_axes())
    with onnx_file.finished(path, example, signature) as draft:
        options = _onnx_options(signature)
        shapes = axes if any(axes) else None
        program: Any = torch.onnx.export(
            module, example, dynamo=True, dynamic_shapes=shapes, **options
        )
        # It names values after their operations, and an output may be `embedding` or `mean` too.
        NameFixPass()(program.model)
        program.save(draft, external_data=True)


def _onnx_torchscript(
    module: nn.Module, example: Example, signature: Signature, path: Path
) -> None:
    served = signature.served
    axes = [*signature.input_axes(), *signature.output_axes()]
    named = dict(zip([*served.inputs, *served.outputs], axes, strict=True))
    with onnx_file.finished(path, example, signature) as draft:
        options = _onnx_options(signature)
        torch.onnx.export(module, example, str(draft), dynamo=False, dynamic_axes=named, **options)


def _onnx_scripted(module: nn.Module, example: Example, signature: Signature, path: Path) -> None:
    _onnx_torchscript(compat.trace(module, example), example, signature, path)


def _onnx_options(signature: Signature) -> dict[str, Any]:
    return {
        "input_names": signature.served.inputs,
        "output_names": signature.served.outputs,
        "opset_version": signature.reference.settings.opset,
        "verbose": False,
    }


def _torchscript(module: nn.Module, example: Example, _: Signature, path: Path) -> None:
    # In memory first, because torch's writer aborts the process when the disk is full.
    draft = io.BytesIO(compat.trace(module, example).save_to_buffer())
    # The debug records hold this machine's paths and the model's source, and nothing needs them.
    with zipfile.ZipFile(draft) as original, zipfile.ZipFile(path, "w") as cleaned:
        for entry in original.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                cleaned.writestr(entry.filename, original.read(entry), entry.compress_type)


def _pt2(module: nn.Module, example: Example, signature: Signature, path: Path) -> None:
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in signature.input_axes()]
    program = torch.export.export(module, example, dynamic_shapes=tuple(shapes), strict=False)
    # Or the file would carry validation rows, and this machine's paths.
    program.example_inputs = None
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    # In memory first, for the same reason as TorchScript.
    torch.export.save(program, draft := io.BytesIO())
    path.write_bytes(draft.getbuffer())


EXPORTERS = {
    "onnx": [
        Exporter("dynamo", _onnx_dynamo),
        Exporter("trace", _onnx_torchscript, traces=True),
        Exporter("script", _onnx_scripted, scripts=True),
    ],
    "torchscript": [
        Exporter("script", _torchscript, scripts=True),
        Exporter("trace", _torchscript, traces=True),
    ],
    "pt2": [Exporter("torch.export", _pt2)],
}
