"""A program from `torch.export`."""

import io
from pathlib import Path

import torch
from torch import nn

from trainrelay import torch_compat
from trainrelay.export.formats.base import Example, Exporter, ExportFormat, Runner, module_runner
from trainrelay.export.signature.signature import FileSignature


def _write(module: nn.Module, example: Example, signature: FileSignature, path: Path) -> None:
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in signature.input_axes()]
    with torch_compat.recurrent_layers_of_any_length():
        program = torch.export.export(module, example, dynamic_shapes=tuple(shapes), strict=False)
    # Otherwise the file would carry validation rows, and this machine's paths.
    program.example_inputs = None
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    # It is saved in memory first, because torch's writer aborts the process when the disk is full.
    torch.export.save(program, draft := io.BytesIO())
    path.write_bytes(draft.getbuffer())


class Pt2Format(ExportFormat):
    exporters = (Exporter("torch.export", _write),)

    def load(self, path: Path, signature: FileSignature) -> list[Runner]:
        with path.open("rb") as file:
            return [module_runner(torch.export.load(file).module())]
