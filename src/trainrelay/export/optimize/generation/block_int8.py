"""A method that suits language models, whose activations have a few huge channels."""

from collections.abc import Sequence

import onnx

from trainrelay.export.optimize.graph import Layer
from trainrelay.export.optimize.methods import Method

_BLOCK_SIZE, _INT8_ARITHMETIC = 64, 4


class BlockInt8(Method):
    """Each 64 weights have a scale, and so has each 64 of a token's inputs.

    An outlier then spoils one block only, and no row depends on another.
    """

    name = "block_int8"
    op_types = "MatMul", "Gemm"
    weight_limit, rounds_inputs = 127, True

    def convert(self, layers: Sequence[Layer]) -> onnx.ModelProto:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        names = {each.node.name + suffix for each in layers for suffix in ("", "_MatMul")}
        quantizer = MatMulNBitsQuantizer(
            self.source.copy(),
            bits=8,
            block_size=_BLOCK_SIZE,
            is_symmetric=True,
            accuracy_level=_INT8_ARITHMETIC,
        )
        quantizer.model.replace_gemm_with_matmul()
        quantizer.nodes_to_exclude = {each.name for each in quantizer.model.nodes()} - names
        quantizer.process()
        model: onnx.ModelProto = quantizer.model.model
        return model
