"""An ONNX model of any size in half precision, through ONNX Runtime's converter."""

import math
from collections.abc import Sequence

import onnx

# Shape inference reads the values of small constants only, such as a shape or a list of axes.
_MOST_READ = 1024


def to_fp16(model: onnx.ModelProto, kept: Sequence[str] = ()) -> onnx.ModelProto:
    """It takes `model` apart. Inputs, outputs and the nodes named in `kept` stay in float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(
        convert_float_to_float16(
            _with_types(model), keep_io_types=True, disable_shape_infer=True, node_block_list=kept
        )
    )
    converted.remove_cascaded_cast_nodes()
    converted.remove_useless_cast_nodes()
    converted.topological_sort()
    result: onnx.ModelProto = converted.model
    return result


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(
        math.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize
        for each in model.graph.initializer
    )


def _with_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inference serialises the model, which fails above 2 GiB, so it gets none of the weights."""
    weights = {}
    for each in model.graph.initializer:
        if math.prod(each.dims) > _MOST_READ and each.HasField("raw_data"):
            weights[each.name] = each.raw_data
            each.ClearField("raw_data")
    typed = onnx.shape_inference.infer_shapes(model)
    for each in typed.graph.initializer:
        if each.name in weights:
            each.raw_data = weights.pop(each.name)
    return typed
