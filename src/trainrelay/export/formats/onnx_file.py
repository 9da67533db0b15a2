"""Turns what an ONNX exporter wrote into the file that is checked and shipped."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message
from torch import Tensor

from trainrelay.export.errors import CannotShip
from trainrelay.export.signature.signature import Signature

ONE_FILE_BYTES = 2_000_000_000
"""Protocol buffers stop at 2 GiB."""


@contextmanager
def finished(path: Path, example: Sequence[Tensor], signature: Signature) -> Iterator[Path]:
    """Gives the exporter a place for its draft, and then writes `path` from it."""
    settings = signature.reference.settings
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield (draft := Path(scratch, path.name))
        model = onnx.load(draft)
        size = sum(file.stat().st_size for file in Path(scratch).iterdir())
    opset = next((each.version for each in model.opset_import if not each.domain), settings.opset)
    if opset != settings.opset:
        raise CannotShip(f"wrote opset {opset}, not {settings.opset}", "Try another export.opset")
    _strip(model)
    _restore_inputs(model.graph, example, signature)
    for output, axes in zip(model.graph.output, signature.output_axes(), strict=False):
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis in axes:
                dimension.dim_param = axes[axis]
    if settings.fp16:
        model, size = _halved(model), size // 2
    external = size > ONE_FILE_BYTES
    # onnx refuses a name that is taken in the working directory, which is the user's.
    with chdir(path.parent):
        onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")


def open_axes(path: Path) -> set[tuple[int, int]]:
    """The axes of its outputs for which the file states no size."""
    outputs = onnx.load(path, load_external_data=False).graph.output
    return {
        (index, axis)
        for index, output in enumerate(outputs)
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim)
        if not dimension.HasField("dim_value")
    }


def _strip(message: Any) -> None:
    """Remove notes, in which the exporters keep stack traces with this machine's paths."""
    for name in ("doc_string", "metadata_props"):
        if name in message.DESCRIPTOR.fields_by_name:
            message.ClearField(name)
    for field in message.DESCRIPTOR.fields:
        if field.message_type and not isinstance(value := getattr(message, field.name), Message):
            for item in value:
                _strip(item)
        elif field.message_type and message.HasField(field.name):
            _strip(value)


def _restore_inputs(
    graph: onnx.GraphProto, example: Sequence[Tensor], signature: Signature
) -> None:
    """A tracer drops an input that the model ignores, but callers go by the signature."""
    present = {each.name for each in graph.input}
    for index, spec in enumerate(signature.as_json()["inputs"]):
        if spec["name"] not in present:
            kind = onnx.helper.np_dtype_to_tensor_dtype(example[index].numpy().dtype)
            unused = onnx.helper.make_tensor_value_info(spec["name"], kind, spec["shape"])
            graph.input.insert(index, unused)


def _halved(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(model)
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converted.topological_sort()
    halved: onnx.ModelProto = converted.model
    return halved
