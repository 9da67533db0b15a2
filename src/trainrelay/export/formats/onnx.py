"""An ONNX graph, which ONNX Runtime checks on the provider that will serve it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import Message
from onnx_ir.passes.common import NameFixPass
from onnxscript import TracedOnnxFunction
from torch import Tensor, nn

from trainrelay import gpus, torch_compat
from trainrelay.artifact import runner
from trainrelay.export.errors import CannotShip
from trainrelay.export.formats.base import Example, Exporter, ExportFormat, Runner
from trainrelay.export.formats.fp16 import to_fp16, weight_bytes
from trainrelay.export.signature.data_stats import Axis
from trainrelay.export.signature.signature import FileSignature

ONE_FILE_BYTES = 2_000_000_000
"""Protocol buffers stop at 2 GiB, so a larger model keeps its weights in a second file."""

# Without this, every export parses the source of onnxscript's 500 operators again.
if isinstance(_parse := vars(TracedOnnxFunction).get("function_ir"), property):
    TracedOnnxFunction.function_ir = _parse.getter(cache(_parse.__get__))  # type: ignore[method-assign, assignment]


def _write_dynamo(
    module: nn.Module, example: Example, signature: FileSignature, path: Path
) -> None:
    axes = tuple(each or None for each in signature.input_axes())
    options: dict[str, Any] = _options(signature) | {"dynamic_shapes": axes if any(axes) else None}
    with _draft_for(path, example, signature) as draft:
        program: Any = torch.onnx.export(module, example, dynamo=True, **options)
        # It names values after their operations, and an output may be `embedding` or `mean` too.
        NameFixPass()(program.model)
        program.save(draft, external_data=True)


def _write_traced(
    module: nn.Module, example: Example, signature: FileSignature, path: Path
) -> None:
    names = [*signature.interface.inputs, *signature.interface.outputs]
    axes = dict(zip(names, [*signature.input_axes(), *signature.output_axes()], strict=True))
    with _draft_for(path, example, signature) as draft:
        options = _options(signature)
        torch.onnx.export(module, example, str(draft), dynamo=False, dynamic_axes=axes, **options)


def _write_scripted(
    module: nn.Module, example: Example, signature: FileSignature, path: Path
) -> None:
    _write_traced(torch_compat.jit_trace(module, example), example, signature, path)


class OnnxFormat(ExportFormat):
    exporters = (
        Exporter("dynamo", _write_dynamo),
        Exporter("trace", _write_traced, traces=True),
        Exporter("script", _write_scripted, scripts=True),
    )
    provider = runner.CPU
    always_returns_tuple = True
    supports_fp16 = True

    def load(self, path: Path, signature: FileSignature) -> list[Runner]:
        """Graph optimisation can change results, so the file must be right with it and without."""
        names, threads = signature.interface.inputs, torch.get_num_threads()
        create = partial(runner.OnnxRunner, path, names, self.provider, threads)
        with _refusing_unavailable_provider():
            return [partial(run_on_tensors, create(optimise)) for optimise in (True, False)]

    def choose_provider(self) -> None:
        setting = self.settings.provider
        with _refusing_unavailable_provider():
            self.provider = runner.choose_provider(
                setting, setting != "cpu" and gpus.is_available()
            )
        if self.fp16 and setting == "auto" and self.provider == runner.CPU:
            raise CannotShip(
                "there is no GPU here, and the CPU computes much of an fp16 model in fp32",
                "Export on a machine with a GPU, or set export.provider: cpu if it is served on "
                "CPUs",
            )

    def open_output_axes(self, path: Path) -> set[Axis]:
        return {
            (index, axis)
            for index, output in enumerate(onnx.load(path, load_external_data=False).graph.output)
            for axis, dimension in enumerate(output.type.tensor_type.shape.dim)
            if not dimension.HasField("dim_value")
        }

    def notes(self) -> list[str]:
        note = "checked on the CPU, which says nothing of fp16 on a GPU"
        return [note] if self.fp16 and self.provider == runner.CPU else []

    def metadata(self, signature: FileSignature) -> dict[str, Any]:
        return {"opset": self.settings.opset, "fp16": self.fp16}


@contextmanager
def _refusing_unavailable_provider() -> Iterator[None]:
    try:
        yield
    except runner.ProviderUnavailable as error:
        raise CannotShip(error.problem, error.advice) from None


def run_on_tensors(session: runner.OnnxRunner, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(map(torch.from_numpy, session([each.contiguous().numpy() for each in inputs])))


def _options(signature: FileSignature) -> dict[str, Any]:
    return {
        "input_names": signature.interface.inputs,
        "output_names": signature.interface.outputs,
        "opset_version": signature.reference.settings.opset,
        "verbose": False,
    }


@contextmanager
def _draft_for(path: Path, example: Example, signature: FileSignature) -> Iterator[Path]:
    """Gives the exporter a place for its draft, and then turns that into the file at `path`."""
    settings = signature.reference.settings
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield (draft := Path(scratch, path.name))
        model = onnx.load(draft)
        size = sum(file.stat().st_size for file in Path(scratch).iterdir())
    opset = next((each.version for each in model.opset_import if not each.domain), settings.opset)
    if opset != settings.opset:
        raise CannotShip(f"wrote opset {opset}, not {settings.opset}", "Try another export.opset")
    _strip_notes(model)
    _restore_inputs(model.graph, example, signature)
    for output, axes in zip(model.graph.output, signature.output_axes(), strict=False):
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis in axes:
                dimension.dim_param = axes[axis]
    if settings.fp16:
        size -= weight_bytes(model)
        model = to_fp16(model)
        size += weight_bytes(model)
    external = size > ONE_FILE_BYTES
    # onnx refuses a name that is taken in the working directory, which is the user's.
    with chdir(path.parent):
        onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")


def _strip_notes(message: Any) -> None:
    """The exporters keep stack traces in these notes, with this machine's paths."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type and not isinstance(value := getattr(message, field.name), Message):
            for item in value:
                _strip_notes(item)
        elif field.message_type and message.HasField(field.name):
            _strip_notes(value)


def _restore_inputs(graph: onnx.GraphProto, example: Example, signature: FileSignature) -> None:
    """A tracer drops an input that the model ignores, but callers go by the signature."""
    present = {each.name for each in graph.input}
    for index, spec in enumerate(signature.as_json()["inputs"]):
        if spec["name"] not in present:
            kind = onnx.helper.np_dtype_to_tensor_dtype(example[index].numpy().dtype)
            unused = onnx.helper.make_tensor_value_info(spec["name"], kind, spec["shape"])
            graph.input.insert(index, unused)
