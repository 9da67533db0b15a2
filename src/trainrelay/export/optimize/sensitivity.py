"""Ranks layers by how much rounding hurts each, and finds how many must stay in full precision."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from trainrelay.artifact.runner import OnnxRunner
from trainrelay.disk.scratch import scratch_folder
from trainrelay.export.optimize.graph import Layer
from trainrelay.export.optimize.methods import Method
from trainrelay.process import child

Array = NDArray[Any]

_PRODUCTS = "Conv", "MatMul", "Gemm"


def rank_layers(method: Method) -> list[Layer]:
    """The most hurt comes first. Each is measured alone, on its full-precision inputs."""
    errors = list(_layer_errors(method))
    return [
        layer for _, layer in sorted(zip(errors, method.layers, strict=True), key=lambda e: -e[0])
    ]


def fewest_layers(count: int, trials: int, is_enough: Callable[[int], bool]) -> int | None:
    """The least number below `count` that `is_enough`, as far as `trials` calls can tell.

    It bisects on a logarithmic scale, because a few layers are usually to blame.
    """
    too_few, enough = 0, count
    for _ in range(trials):
        if enough - too_few < 2:
            break
        middle = min(round(math.sqrt((too_few + 1) * enough)), enough - 1)
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough if enough < count else None


def _layer_errors(method: Method) -> Iterator[float]:
    inputs = inputs_of_layers(method)
    for layer in child.with_heartbeats(method.layers):
        weights = onnx.numpy_helper.to_array(layer.weight)
        rounded = np.multiply(*layer.rounded_weights(method.weight_limit))
        if layer.node.op_type not in _PRODUCTS:
            yield _noise(weights, rounded, layer.channel_axis)
            continue
        given, is_convolution = inputs[layer.node.input[0]], layer.node.op_type == "Conv"
        product = _product(layer, method.source.model)
        exact = product(given, weights)
        rough = product(_as_uint8(given) if method.rounds_inputs else given, rounded)
        if is_convolution and method.rounds_convolution_outputs:
            rough = _as_uint8(rough)
        yield _noise(exact, rough, 1 if is_convolution else -1)


def inputs_of_layers(method: Method) -> dict[str, Array]:
    nodes = [each.node for each in method.layers if each.node.op_type in _PRODUCTS]
    model, feed = method.source.copy(), method.calibration.probe
    known = {each.name for each in model.graph.output} | feed.keys()
    for name in dict.fromkeys(node.input[0] for node in nodes if node.input[0] not in known):
        model.graph.output.append(_float_tensor(name))
    with scratch_folder("layers") as scratch:
        method.source.save(model, path := scratch / "model.onnx")
        outputs = OnnxRunner(path, list(feed), optimise=False)(list(feed.values()))
    return feed | dict(zip((each.name for each in model.graph.output), outputs, strict=True))


def _product(layer: Layer, model: onnx.ModelProto) -> Callable[[Array, Array], Array]:
    """The layer without its bias, as a function of its input and its weights."""
    import onnxruntime

    node = helper.make_node(layer.node.op_type, ["x", "w"], ["y"])
    node.attribute.extend(layer.node.attribute)
    graph = helper.make_graph([node], "layer", [*map(_float_tensor, "xw")], [_float_tensor("y")])
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(
        alone.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda given, weights: session.run(None, {"x": given, "w": weights})[0]


def _float_tensor(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def _as_uint8(values: Array) -> Array:
    step = (values.max(initial=0) - values.min(initial=0)) / 255
    return np.asarray(np.round(values / step) * step) if step else values


def _noise(exact: Array, rough: Array, channel_axis: int) -> float:
    """The mean of each channel's own relative error, so that an outlier cannot hide the others."""
    others = tuple(axis for axis in range(exact.ndim) if axis != channel_axis % exact.ndim)
    with np.errstate(all="ignore"):
        shares = np.square(rough - exact).sum(others) / np.square(exact).sum(others)
    return float(np.minimum(np.nan_to_num(shares), 1).mean())
