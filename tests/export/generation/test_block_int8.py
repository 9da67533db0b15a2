"""The method that rounds by blocks, on a layer whose input has a huge channel."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from trainrelay.artifact.runner import CPU, OnnxRunner
from trainrelay.export.optimize.generation.block_int8 import BlockInt8
from trainrelay.export.optimize.graph import SourceGraph
from trainrelay.export.optimize.methods import without_library_logs


@pytest.mark.parametrize("op_type", ["MatMul", "Gemm"])
def test_an_outlier_costs_no_precision_and_rows_stay_apart(tmp_path, op_type):
    random = np.random.default_rng(0)
    given, weights = (random.standard_normal(s, np.float32) for s in [(8, 96), (96, 40)])
    given[:, 5] += 1000
    sides = ([helper.make_tensor_value_info(n, 1, ["batch", w])] for n, w in [("x", 96), ("y", 40)])
    node = helper.make_node(op_type, ["x", "w"], ["y"])
    graph = helper.make_graph([node], "layer", *sides, [numpy_helper.from_array(weights, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, file := tmp_path / "model.onnx")

    method = BlockInt8(SourceGraph(file, tmp_path), SimpleNamespace(probe={"x": given}), CPU)
    with without_library_logs():
        converted = method.convert(method.layers)
    assert [each.op_type for each in converted.graph.node].count("MatMulNBits") == 1
    onnx.save(converted, file := tmp_path / "int8.onnx")
    [found] = (run := OnnxRunner(file, ["x"]))([given])
    # With the outlier in int8, the errors are above 10.
    assert 0 < np.abs(found - given @ weights).max() < 0.5
    np.testing.assert_allclose(run([given[:1]])[0], found[:1], atol=0.01)
