"""A method that suits language models, whose activations have a few huge channels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from trainrelay.export.optimize.graph import Layer
from trainrelay.export.optimize.methods import Method
from trainrelay.export.optimize.sensitivity import inputs_of_layers

_BLOCK_SIZE, _INT8_ARITHMETIC = 64, 4
# An outlier is this many times the median channel's size. At most one channel in so many is one.
_OUTLIER_FACTOR, _CHANNELS_FOR_AN_OUTLIER = 4, 48


class BlockInt8(Method):
    """Each 64 weights have a scale, and so has each 64 of a token's inputs.

    No row depends on another. As in LLM.int8(), outlier channels are multiplied in float32.
    """

    name = "block_int8"
    op_types = "MatMul", "Gemm"
    weight_limit, rounds_inputs = 127, True

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        outliers = self._outliers
        names = {each.node.name + suffix for each in layers for suffix in ("", "_MatMul")}
        quantizer = MatMulNBitsQuantizer(
            self.source.copy(),
            bits=8,
            block_size=_BLOCK_SIZE,
            is_symmetric=True,
            accuracy_level=_INT8_ARITHMETIC,
        )
        (model := quantizer.model).replace_gemm_with_matmul()
        for node in [each for each in model.nodes() if each.name in names]:
            if node.op_type == "MatMul" and len(channels := outliers[node.input[0]]):
                _split_off(model.graph(), node, model.get_initializer(node.input[1]), channels)
        model.topological_sort()
        quantizer.nodes_to_exclude = {each.name for each in model.nodes()} - names
        quantizer.process()
        quantized: onnx.ModelProto = quantizer.model.model
        return quantized

    @cached_property
    def _outliers(self) -> dict[str, NDArray[np.int64]]:
        """By the name of a layer's input."""
        inputs = inputs_of_layers(self)
        return {each.node.input[0]: _find(inputs[each.node.input[0]]) for each in self.layers}


def _find(values: NDArray[Any]) -> NDArray[np.int64]:
    sizes = np.abs(values).reshape(-1, values.shape[-1]).mean(0)
    largest = np.argsort(-sizes)[: len(sizes) // _CHANNELS_FOR_AN_OUTLIER]
    return np.sort(largest[sizes[largest] > _OUTLIER_FACTOR * np.median(sizes)])


def _split_off(
    graph: onnx.GraphProto, node: onnx.NodeProto, weight: onnx.TensorProto, channels: NDArray[Any]
) -> None:
    """`node` gets zeros in these channels of its input, and their own product is added to its."""
    given, result, own = node.input[0], node.output[0], f"{node.name}.outliers"
    mask = np.ones(weight.dims[0], np.float32)
    mask[channels] = 0
    constants = {"mask": mask, "index": channels, "rows": numpy_helper.to_array(weight)[channels]}
    for name, array in constants.items():
        graph.initializer.append(numpy_helper.from_array(array, f"{own}.{name}"))

    def add(op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        graph.node.append(
            helper.make_node(op_type, inputs, [output], f"{own}.{op_type}", **attributes)
        )
        return output

    node.input[0] = add("Mul", [given, f"{own}.mask"], f"{own}.zeroed")
    node.output[0] = f"{own}.rest"
    picked = add("Gather", [given, f"{own}.index"], f"{own}.picked", axis=-1)
    add("Add", [node.output[0], add("MatMul", [picked, f"{own}.rows"], f"{own}.product")], result)
