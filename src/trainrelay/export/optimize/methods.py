"""The ways to make a candidate. To add one, write its class and list it in `METHODS`."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from trainrelay.artifact.runner import CUDA
from trainrelay.disk.scratch import scratch_folder
from trainrelay.export.formats.fp16 import to_fp16
from trainrelay.export.optimize.base import Calibration
from trainrelay.export.optimize.graph import Layer, SourceGraph
from trainrelay.process import child

# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, and 2 * 255 * 127 does not
# fit. `reduce_range` keeps weights within 64. It is always on, as any processor may serve the file.
_INT8_ARITHMETIC = {"per_channel": True, "reduce_range": True}
# Between two int8 convolutions these stay in int8, which saves a conversion each way.
_BETWEEN_CONVOLUTIONS = {
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "Add", "Mul", "Concat"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
}


class Method(ABC):
    name: str
    op_types: Sequence[str] = ()
    """The kinds of layer that it converts, any of which may be left in full precision."""
    weight_limit = 64
    rounds_inputs = rounds_convolution_outputs = False
    """With `weight_limit`, these tell how much it may hurt a layer."""
    batch_dependent = False
    """Whether a row's result depends on the others in its batch."""

    def __init__(self, source: SourceGraph, calibration: Calibration, provider: str) -> None:
        self.source, self.calibration, self.provider = source, calibration, provider

    @property
    def layers(self) -> list[Layer]:
        return [each for each in self.source.layers if each.node.op_type in self.op_types]

    def why_not_tried(self) -> str | None:
        kinds = ", ".join(self.op_types)
        return None if self.layers else f"the model has no layer that it converts ({kinds})"

    @abstractmethod
    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        """The model with these of its `layers` converted."""


class Fused(Method):
    name = "fused"

    def why_not_tried(self) -> str | None:
        return None

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        with scratch_folder("fused") as scratch:
            # The next level lays out weights for this very processor.
            path = scratch / "model.onnx"
            self.source.optimize_offline(path, "ORT_ENABLE_EXTENDED", self.provider)
            return onnx.load(path)


class DynamicInt8(Method):
    name = "dynamic_int8"
    # ONNX Runtime's dynamic convolution is slower than its float32 one.
    op_types = "MatMul", "Gemm", "LSTM"
    rounds_inputs = batch_dependent = True

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        from onnxruntime.quantization import quantize_dynamic

        # It first turns each Gemm into a MatMul of another name.
        names = [each.node.name + suffix for each in layers for suffix in ("", "_MatMul")]
        with scratch_folder("dynamic") as scratch:
            quantize_dynamic(
                self.source.folded_file,
                path := scratch / "model.onnx",
                ["MatMul", "LSTM"],
                nodes_to_quantize=names,
                use_external_data_format=self.source.is_large,
                **_INT8_ARITHMETIC,
            )
            return onnx.load(path)


class StaticInt8(Method):
    name = "static_int8"
    op_types = "Conv", "MatMul", "Gemm"
    rounds_inputs = rounds_convolution_outputs = True

    def why_not_tried(self) -> str | None:
        if not self.calibration.are_training_rows:
            return "there is no data.train to calibrate on"
        return super().why_not_tried()

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        """`quantize_static` would calibrate again for each trial."""
        from onnxruntime.quantization import QDQQuantizer, QuantType

        nodes = self._with_nodes_between(layers)
        model, ranges = self.source.copy(), copy.deepcopy(self._ranges)
        for own, shared in _give_own_inputs(model.graph, nodes).items():
            ranges.data[own] = ranges[shared]
        quantizer = QDQQuantizer(
            model,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=ranges,
            nodes_to_quantize=[each.name for each in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=sorted({each.op_type for each in nodes}),
            # Their kernels can give float32, which is what attention and the norms then need.
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
            **_INT8_ARITHMETIC,
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        quantized: onnx.ModelProto = quantizer.model.model
        return quantized

    def _with_nodes_between(self, layers: Sequence[Layer]) -> list[onnx.NodeProto]:
        nodes = [each.node for each in layers]
        in_int8 = {each.output[0] for each in nodes if each.op_type == "Conv"}
        for node in self.source.model.graph.node:
            data = node.input[:1] if node.op_type in ("Clip", "Resize") else node.input
            if node.op_type in _BETWEEN_CONVOLUTIONS and in_int8.issuperset(data):
                nodes.append(node)
                in_int8.add(node.output[0])
        return nodes

    @cached_property
    def _ranges(self) -> Any:
        from onnxruntime.quantization import create_calibrator

        op_types = sorted({each.op_type for each in self._with_nodes_between(self.layers)})
        feeds = iter(child.with_heartbeats(self.calibration.feeds))
        with scratch_folder("calibration") as scratch:
            calibrator = create_calibrator(
                self.source.folded_file,
                op_types,
                str(scratch / "model.onnx"),
                use_external_data_format=self.source.is_large,
            )
            calibrator.collect_data(SimpleNamespace(get_next=lambda: next(feeds, None)))
            return calibrator.compute_data()


def _give_own_inputs(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, str]:
    """`nodes` get copies of the float tensors that they share. Returns each copy's original.

    The quantizer rounds a tensor for all who read it: a residual sum, a layer that was to stay in
    full precision, and the caller too if it is an output.
    """
    names = {each.name for each in nodes}
    in_int8 = {each.output[0] for each in nodes if each.op_type not in ("MatMul", "Gemm")}
    shared = {name for node in graph.node if node.name not in names for name in node.input}
    shared = (shared | {each.name for each in graph.output}) - in_int8
    originals: dict[str, str] = {}
    for node in graph.node:
        if node.name in names and (name := node.input[0]) in shared:
            node.input[0] = f"{name}.own"
            originals[node.input[0]] = name
    for own, name in originals.items():
        first = next(place for place, node in enumerate(graph.node) if own in node.input)
        graph.node.insert(first, helper.make_node("Identity", [name], [own], own))
    return originals


class WeightOnlyInt8(Method):
    """Weights are stored in int8, and become float32 again when the file is loaded."""

    name = "weight_only_int8"
    op_types = "Conv", "MatMul", "Gemm", "LSTM", "Gather"
    weight_limit = 127

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        graph = (model := self.source.copy()).graph
        converted, nodes = {each.weight.name: each for each in layers}, []
        for name, layer in converted.items():
            whole, scales = layer.rounded_weights(self.weight_limit)
            graph.initializer.append(numpy_helper.from_array(whole, f"{name}.int8"))
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scale"))
            # ONNX Runtime folds these once, whereas it would run a DequantizeLinear at each call.
            cast = f"{name}.float"
            nodes.append(
                helper.make_node("Cast", [f"{name}.int8"], [cast], to=onnx.TensorProto.FLOAT)
            )
            nodes.append(helper.make_node("Mul", [cast, f"{name}.scale"], [name]))
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in converted:
                del graph.initializer[index]
        for node in reversed(nodes):
            graph.node.insert(0, node)
        return model


class Fp16(Method):
    name = "fp16"
    op_types = "Conv", "MatMul", "Gemm", "LSTM", "Gather"
    weight_limit, rounds_inputs = 127, True

    def why_not_tried(self) -> str | None:
        return super().why_not_tried() if self.provider == CUDA else "it needs the CUDA provider"

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        kept = {each.node.name for each in self.layers} - {each.node.name for each in layers}
        return to_fp16(self.source.copy(), sorted(kept))


METHODS: Sequence[type[Method]] = Fused, DynamicInt8, StaticInt8, WeightOnlyInt8, Fp16


@contextmanager
def without_library_logs() -> Iterator[None]:
    """The quantizers log advice to the root logger, which would also give it a handler for good."""
    root, handler = logging.getLogger(), logging.NullHandler()
    disabled = root.manager.disable
    root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)
        root.removeHandler(handler)
